//! Measurements that `rankwise bench` does not make.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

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

pub fn predict(len: usize, gigabits: f64, ranks_on_each_host: &[usize]) -> Result<()> {
    let hosts = ranks_on_each_host.iter().enumerate().flat_map(|(host, &ranks)| vec![host; ranks]);
    let mut simulation = Simulation::new(hosts.collect(), Operation::AllReduce { len });
    simulation.network = Link::gigabits(gigabits);
    simulation.buffer_bytes = SOCKET_BUFFER_BYTES;
    simulation.check_results = false;
    report(json!({"seconds": simulation.run()?.time.as_secs_f64()}))
}
