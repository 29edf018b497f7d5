//! `--replace` and `--join` with ranks that really train. Each test's ranks are that test, run again.

use std::process::exit;
use std::time::Duration;
use std::{env, fs, thread};

use rankwise_collectives::DType;
use rankwise_elastic::{Config, Elastic, Error, Gradient};
use rustix::process::{Signal, kill_process};

use crate::support::*;

const SAMPLES: usize = 60;
const RATE: f64 = 1e-4;

fn as_rank() {
    if env::var_os("RANKWISE_LAUNCHER").is_some() {
        match train() {
            Ok(()) | Err(Error::Finished) => exit(0),
            Err(Error::Left(_)) => exit(143),
            Err(error) => panic!("{error}"),
        }
    }
}

/// Moves a weight towards the samples' mean, until any rank sees the file `enough`. A rank prints
/// its pid once it has computed a batch.
fn train() -> Result<(), Error> {
    let mut config = Config::new(SAMPLES, SAMPLES)?;
    config.checkpoints = env::var_os("CHECKPOINTS").map(Into::into);
    config.checkpoint_interval = Some(Duration::from_millis(50));
    let mut weights = vec![0f64];
    let mut job = Elastic::start(config, &[Gradient::new(DType::F64, 2)], &mut weights)?;
    println!("\nfrom step {}", job.step());
    let (mut mean, mut has_spoken) = ([0f64; 2], false);
    while mean[1] == 0.0 {
        let mut has_worked = false;
        while let Some(batch) = job.next_batch(&mut weights)? {
            let sum: f64 = batch.indices.iter().map(|&index| weights[0] - index as f64).sum();
            let is_enough = fs::exists("enough")?;
            job.add(0, &[sum / batch.indices.len() as f64, f64::from(u8::from(is_enough))])?;
            thread::sleep(Duration::from_millis(10));
            has_worked = true;
        }
        job.mean(0, &mut mean)?;
        weights[0] -= RATE * mean[0];
        if has_worked && !std::mem::replace(&mut has_spoken, true) {
            println!("pid {}", std::process::id());
        }
    }
    job.finish(&mut weights)?;
    println!("result {} {}", job.step(), weights[0]);
    Ok(())
}

/// Checks that so many ranks have the weight of an undisturbed run.
#[track_caller]
fn check(nodes: &[Finished], ranks: usize) {
    let lines = nodes.iter().flat_map(|node| node.stdout.lines());
    let results = Vec::from_iter(lines.filter_map(|line| Some(line.split_once("] result ")?.1)));
    assert_eq!(results, vec![results[0]; ranks], "{nodes:?}");
    let (steps, weight) = results[0].split_once(' ').unwrap();
    let mean = (SAMPLES - 1) as f64 / 2.0;
    let expected = mean * (1.0 - (1.0 - RATE).powi(steps.parse().unwrap()));
    assert!((weight.parse::<f64>().unwrap() - expected).abs() < 1e-9, "{weight} for {expected}");
}

#[test]
fn training_outlives_one_rank_and_then_all() {
    as_rank();
    let node = Running::start(launcher("-n 3 --replace 4").env("CHECKPOINTS", "saved"));
    kill_process(node.pids(3)[0], Signal::KILL).unwrap();
    let members = node.pids(4).split_off(1);
    eventually("a checkpoint", || {
        let mut files = fs::read_dir(node.path("saved")).into_iter().flatten().flatten();
        files.any(|file| !file.file_name().to_string_lossy().starts_with('.'))
    });
    for signal in [Signal::STOP, Signal::KILL] {
        members.iter().for_each(|&pid| kill_process(pid, signal).unwrap());
    }
    node.pids(7);
    node.touch("enough");
    let done = node.finish().exits(0).complains("starting it again (replacement 2 of 4)");
    assert_eq!(done.stdout.matches("from step 0\n").count(), 3, "{done:?}");
    check(&[done], 3);
}

#[test]
fn training_outlives_node_0_and_moves_to_a_node_that_joins() {
    as_rank();
    let port = Port::reserve();
    let [(zero, _), (one, at_one)] = two_nodes(&port, "-n 2 --replace 1");
    let (first, second) = (zero.pids(2), one.pids(2));
    zero.signal(Signal::KILL);
    eventually("node 0 to go", || all_gone(&first));
    kill_process(second[0], Signal::KILL).unwrap();
    one.pids(3);

    let (two, at_two) = shared(&format!("-n 1 --join {at_one}"));
    two.pids(1);
    let (three, _) = shared(&format!("-n 2 --join {at_two}"));
    three.pids(2);
    two.signal(Signal::TERM);
    two.finish().exits(143);
    three.touch("enough");
    check(&[one.finish().exits(0), three.finish().exits(0)], 4);
}
