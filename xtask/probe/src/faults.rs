//! Jobs in which ranks die, or lose each other.

use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rankwise_collectives::{Error, Options, ProcessGroup, ReduceOp};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;

use crate::lines::{report, told_to_proceed};
use crate::{checked, exercise};

/// More elements than the buffers of a connection hold.
const LONG: usize = 8 << 20;

fn die() -> Result<()> {
    Ok(kill_process(getpid(), Signal::KILL)?)
}

pub fn restarts() -> Result<()> {
    let (attempt, rank) = (env::var("TORCHELASTIC_RESTART_COUNT")?, env::var("RANK")?);
    match (attempt.as_str(), rank.as_str()) {
        // Without rank 3 the others stay in set-up, where rank 2 dies.
        ("0", "3") => thread::sleep(Duration::from_secs(60)),
        ("0", _) => {
            if rank == "2" {
                thread::spawn(|| {
                    thread::sleep(Duration::from_secs(1));
                    die()
                });
            }
            ProcessGroup::from_env()?;
        }
        ("1", _) => {
            let world = ProcessGroup::from_env()?;
            checked::all_reduce(&world, 1001)?;
            // Only this line shows that the attempt did not fail for some other reason.
            if rank == "1" {
                report(json!({"dying_after_set_up": 1}))?;
                die()?;
            }
            world.barrier()?;
        }
        _ => return exercise::everything(),
    }
    bail!("attempt {attempt} outlived a rank's death")
}

pub fn endure() -> Result<()> {
    let world = ProcessGroup::from_env()?;
    report(json!({"ready": world.rank()}))?;
    while told_to_proceed()? {
        checked::all_reduce(&world, LONG)?;
        report(json!({"reduced": true}))?;
    }
    Ok(())
}

pub fn report_failure(error: &Error, start: Instant) -> Result<()> {
    let failure = error.failure().with_context(|| format!("no failure of the group: {error}"))?;
    let (cause, seconds) = (format!("{:?}", failure.cause()), start.elapsed().as_secs_f64());
    let error = error.to_string();
    report(json!({"cause": cause, "ranks": failure.ranks(), "seconds": seconds, "error": error}))
}

pub fn partition(timeout: Duration, patience: Duration) -> Result<()> {
    let mut options = Options::from_env()?;
    options.timeout = timeout;
    let start = Instant::now();
    let world = match ProcessGroup::from_env_with(options) {
        Ok(world) => world,
        Err(error) => return report_failure(&error, start),
    };
    checked::all_reduce(&world, 1001)?;
    report(json!({"ready": world.rank()}))?;

    told_to_proceed()?;
    let start = Instant::now();
    let error = world.all_reduce(&mut [1.0f32; 1001], ReduceOp::Sum).err();
    report_failure(&error.context("an all-reduce crossed the partition")?, start)?;

    let mut smaller = None;
    while told_to_proceed()? {
        report(match smaller.take().map_or_else(|| world.shrink(patience), Ok) {
            Ok(group) => {
                checked::all_reduce(&group, 100_001)?;
                json!({"went_on_with": smaller.insert(group).world_ranks()})
            }
            Err(Error::NoMajority { present, possible }) => {
                json!({"no_majority": present, "possible": possible})
            }
            Err(Error::Excluded { survivors }) => json!({"excluded_by": survivors}),
            Err(error) => return Err(error.into()),
        })?;
    }
    Ok(())
}
