//! The long versions of the chaos and leak tests.

use std::num::NonZeroU64;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};

use crate::shell::{cargo, run};

/// How many seeds one run of the test takes. It stops at the first that fails.
const BATCH: u64 = 25;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// Random jobs with one random fault each.
    Chaos,
    /// Memory, threads and descriptors over many operations and groups.
    Leaks,
}

#[derive(Debug, Args)]
pub struct Soak {
    /// Run only this part.
    part: Option<Part>,
    /// The first seed of the chaos run.
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// How many faults, each with the next seed.
    #[arg(long, default_value_t = 1000)]
    count: u32,
    /// How many chaos jobs run at once.
    #[arg(long, default_value = "2")]
    jobs: NonZeroU64,
    /// How many operations must leave usage flat.
    #[arg(long, default_value_t = 1_000_000)]
    operations: u64,
    /// How many groups must.
    #[arg(long, default_value_t = 1000)]
    groups: u64,
}

fn tests() -> Command {
    let mut command = cargo();
    command.args(["test", "--quiet", "--package", "rankwise-collectives", "--test", "faults"]);
    command
}

impl Soak {
    pub fn run(&self) -> Result<()> {
        run(tests().arg("--no-run"))?;
        if self.part != Some(Part::Leaks) {
            self.chaos()?;
        }
        if self.part != Some(Part::Chaos) {
            run(tests()
                .args(["--", "leaks::", "--nocapture", "--test-threads=1"])
                .env("SOAK_OPERATIONS", self.operations.to_string())
                .env("SOAK_GROUPS", self.groups.to_string()))?;
        }
        Ok(())
    }

    fn chaos(&self) -> Result<()> {
        let (began, end) = (Instant::now(), u64::from(self.seed) + u64::from(self.count));
        let (next, passed) = (AtomicU64::new(self.seed.into()), AtomicU64::new(0));
        let work = || {
            let firsts = std::iter::repeat_with(|| next.fetch_add(BATCH, Ordering::Relaxed));
            for first in firsts.take_while(|&first| first < end) {
                let count = BATCH.min(end - first);
                match batch(first, count) {
                    Ok(()) => drop(passed.fetch_add(count, Ordering::Relaxed)),
                    Err(error) => eprintln!("{error}"),
                }
            }
        };
        std::thread::scope(|scope| (0..self.jobs.get()).for_each(|_| drop(scope.spawn(work))));
        ensure!(passed.into_inner() == u64::from(self.count), "the chaos run failed; see above");
        println!(
            "{} faults in {:.0?}: no hang, wrong result or wrong blame",
            self.count,
            began.elapsed()
        );
        Ok(())
    }
}

fn batch(first: u64, count: u64) -> Result<()> {
    let mut command = tests();
    command.args(["--", "chaos::", "--nocapture"]);
    command.env("CHAOS_SEED", first.to_string()).env("CHAOS_COUNT", count.to_string());
    let done = command.output()?;
    let output = String::from_utf8_lossy(&done.stdout);
    match output.lines().find(|line| line.starts_with("from seed")) {
        Some(tally) if done.status.success() => println!("{tally}"),
        _ => bail!("{output}{}", String::from_utf8_lossy(&done.stderr)),
    }
    Ok(())
}
