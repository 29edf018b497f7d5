//! Measurements that `rankwise bench` does not make.

use std::hint::black_box;
use std::time::{Duration, Instant, SystemTime};
use std::{mem, thread};

use anyhow::{Result, ensure};
use rankwise_collectives::simulator::{Link, Operation, Simulation};
use rankwise_collectives::{ProcessGroup, ReduceOp};
use serde_json::json;

use crate::lines::report;
use crate::{checked, kernel};

/// What Linux lets a socket's send buffer grow to.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

pub fn startup() -> Result<()> {
    let now = || anyhow::Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64());
    let world = ProcessGroup::from_env()?;
    let formed = now()?;
    checked::all_reduce(&world, 256)?;
    let reduced = now()?;
    world.close()?;
    report(json!({"formed": formed, "reduced": reduced}))
}

pub fn memory(len: usize) -> Result<()> {
    let mut data = black_box(vec![1.0f32; len]);
    let before = kernel::peak_resident_bytes()?;
    let world = ProcessGroup::from_env()?;
    world.all_reduce(&mut data, ReduceOp::Sum)?;
    let extra = kernel::peak_resident_bytes()?.saturating_sub(before);
    ensure!(data.iter().all(|&sum| sum == world.size() as f32), "a sum is wrong");
    world.close()?;
    report(json!({"extra_bytes": extra}))
}

pub fn idle(wait: Duration) -> Result<()> {
    let world = ProcessGroup::from_env()?;
    checked::all_reduce(&world, 256)?;
    let (start, used) = (Instant::now(), kernel::processor_time()?);
    if world.rank() == 0 {
        thread::sleep(wait);
    }
    checked::all_reduce(&world, 256)?;
    let share = (kernel::processor_time()? - used).div_duration_f64(start.elapsed());
    world.close()?;
    report(json!({"share": share}))
}

pub fn overlap(len: usize) -> Result<()> {
    const TRIAL_STEPS: u64 = 10_000_000;
    let world = ProcessGroup::from_env()?;
    let mut data = vec![1.0f32; len];
    let mut time = |reduces: bool, steps: u64| {
        median_seconds(&world, || {
            let work = reduces.then(|| world.start_all_reduce(mem::take(&mut data), ReduceOp::Avg));
            compute(steps);
            if let Some(work) = work {
                data = work.wait()?;
            }
            Ok(())
        })
    };
    let reduce = time(true, 0)?;
    let steps = (TRIAL_STEPS as f64 * reduce / time(false, TRIAL_STEPS)?) as u64;
    let found =
        json!({"reduce": reduce, "compute": time(false, steps)?, "both": time(true, steps)?});
    ensure!(data.iter().all(|&mean| mean == 1.0), "a mean is wrong");
    world.close()?;
    report(found)
}

/// A fixed amount of arithmetic, which takes longer if anything else uses its core.
fn compute(steps: u64) {
    black_box((0..steps).fold(black_box(0.5f64), |x, _| 3.9 * x * (1.0 - x)));
}

/// Of the slowest rank.
fn median_seconds(group: &ProcessGroup, mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = [0.0; 5];
    for seconds in &mut times {
        group.barrier()?;
        let start = Instant::now();
        run()?;
        *seconds = start.elapsed().as_secs_f64();
    }
    group.all_reduce(&mut times, ReduceOp::Max)?;
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

pub fn predict(len: usize, gigabits: f64, ranks_on_each_host: &[usize]) -> Result<()> {
    let hosts = ranks_on_each_host.iter().enumerate().flat_map(|(host, &ranks)| vec![host; ranks]);
    let mut simulation = Simulation::new(hosts.collect(), Operation::AllReduce { len });
    simulation.network = Link::gigabits(gigabits);
    simulation.buffer_bytes = SOCKET_BUFFER_BYTES;
    simulation.check_results = false;
    report(json!({"seconds": simulation.run()?.time.as_secs_f64()}))
}
