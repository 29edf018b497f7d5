//! The long versions of the membership, chaos, elastic and leak tests.

pub mod elastic;

use std::num::NonZeroU64;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};

use crate::shell::{cargo, run};

/// How many seeds one run of a test takes. It stops at the first that fails.
const CHAOS_BATCH: u64 = 25;
const MEMBERSHIP_BATCH: u64 = 5000;
/// Unless a count or a size is asked for, so many simulated jobs of so many ranks follow the others.
const LARGE_JOBS: (u64, u64) = (4, 1000);

const FAULTS: &[&str] = &["--test", "faults"];
const LIBRARY: &[&str] = &["--lib"];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// Simulated jobs, with any number of faults.
    Membership,
    /// Random jobs with one random fault each.
    Chaos,
    /// Elastic jobs with 20 random kills, freezes, partitions and joins each.
    Elastic,
    /// Memory, threads and descriptors over many operations and groups.
    Leaks,
}

#[derive(Debug, Args)]
pub struct Soak {
    /// Run only this part.
    part: Option<Part>,
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// How many seeds [default: 100000 for membership, 1000 for chaos, 50 for elastic].
    #[arg(long)]
    count: Option<u32>,
    /// The size of every simulated job, in place of what its seed says.
    #[arg(long, requires = "count", value_parser = clap::value_parser!(u64).range(3..=1000))]
    ranks: Option<u64>,
    /// Print every message of the simulated jobs, or the log of the elastic ones.
    #[arg(long, requires = "count")]
    trace: bool,
    /// How many jobs run at once [default: 2, or 6 elastic ones, which mostly wait].
    #[arg(long)]
    jobs: Option<NonZeroU64>,
    /// How many operations must leave usage flat.
    #[arg(long, default_value_t = 1_000_000)]
    operations: u64,
    /// How many groups must. The bounded queue of notices fills during the first 2,000.
    #[arg(long, default_value_t = 10_000)]
    groups: u64,
}

fn tests(target: &[&str]) -> Command {
    let mut command = cargo();
    command.args(["test", "--quiet", "--package", "rankwise-collectives"]).args(target);
    command
}

impl Soak {
    pub fn run(&self) -> Result<()> {
        let includes = |part| self.part.is_none_or(|only| only == part);
        if includes(Part::Membership) {
            run(tests(LIBRARY).arg("--no-run"))?;
            self.membership(self.count.unwrap_or(100_000).into(), self.ranks)?;
            if self.count.is_none() {
                self.membership(LARGE_JOBS.0, Some(LARGE_JOBS.1))?;
            }
        }
        if includes(Part::Chaos) {
            run(tests(FAULTS).arg("--no-run"))?;
            self.seeds(self.count.unwrap_or(1000).into(), CHAOS_BATCH, |first, count| {
                let mut command = tests(FAULTS);
                command.args(["--", "chaos::", "--nocapture"]);
                command.env("CHAOS_SEED", first.to_string()).env("CHAOS_COUNT", count.to_string());
                command
            })?;
        }
        if includes(Part::Elastic) {
            self.elastic()?;
        }
        if includes(Part::Leaks) {
            run(tests(FAULTS)
                .args(["--", "leaks::", "--nocapture", "--test-threads=1"])
                .env("SOAK_OPERATIONS", self.operations.to_string())
                .env("SOAK_GROUPS", self.groups.to_string()))?;
        }
        Ok(())
    }

    fn jobs(&self, default: u64) -> u64 {
        self.jobs.map_or(default, NonZeroU64::get)
    }

    fn elastic(&self) -> Result<()> {
        let (programs, began) = (elastic::prepare()?, Instant::now());
        let (seeds, total) = (self.count.unwrap_or(elastic::SEEDS), Mutex::default());
        self.side_by_side(seeds.into(), 1, self.jobs(6), |seed, _| {
            let tally = elastic::supervise(&programs, seed, self.trace)?;
            println!("seed {seed}: {tally}");
            elastic::Tally::add(&mut total.lock().expect("nothing panics under it"), tally);
            Ok(())
        })?;
        println!("{seeds} seeds in {:.0?}: {}", began.elapsed(), total.into_inner()?);
        println!("no hang, no split, no sample lost or repeated, and all replicas equal");
        Ok(())
    }

    fn membership(&self, count: u64, ranks: Option<u64>) -> Result<()> {
        let batch = count.div_ceil(self.jobs(2)).clamp(1, MEMBERSHIP_BATCH);
        self.seeds(count, batch, |first, count| {
            let mut command = tests(LIBRARY);
            command.args(["--", "membership::simulator::random_faults", "--nocapture"]);
            command.env("MEMBERSHIP_SEED", first.to_string());
            command.env("MEMBERSHIP_COUNT", count.to_string());
            command.envs(ranks.map(|ranks| ("MEMBERSHIP_RANKS", ranks.to_string())));
            command.envs(self.trace.then_some(("MEMBERSHIP_TRACE", "1")));
            command
        })
    }

    /// Runs `total` seeds in batches. `test` takes a batch's first seed and its count.
    fn seeds(
        &self,
        total: u64,
        batch: u64,
        test: impl Fn(u64, u64) -> Command + Sync,
    ) -> Result<()> {
        let began = Instant::now();
        let run = |first, count| self.run_batch(test(first, count));
        self.side_by_side(total, batch, self.jobs(2), run)?;
        println!("{total} seeds in {:.0?}: no hang, wrong result or wrong blame", began.elapsed());
        Ok(())
    }

    fn side_by_side(
        &self,
        total: u64,
        batch: u64,
        jobs: u64,
        run: impl Fn(u64, u64) -> Result<()> + Sync,
    ) -> Result<()> {
        let end = u64::from(self.seed) + total;
        let (next, passed) = (AtomicU64::new(self.seed.into()), AtomicU64::new(0));
        let work = || {
            let firsts = std::iter::repeat_with(|| next.fetch_add(batch, Ordering::Relaxed));
            for first in firsts.take_while(|&first| first < end) {
                let count = batch.min(end - first);
                match run(first, count) {
                    Ok(()) => drop(passed.fetch_add(count, Ordering::Relaxed)),
                    Err(error) => eprintln!("{error}"),
                }
            }
        };
        std::thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(work))));
        ensure!(passed.into_inner() == total, "a seed failed; see above");
        Ok(())
    }

    fn run_batch(&self, mut test: Command) -> Result<()> {
        let done = test.output()?;
        let output = String::from_utf8_lossy(&done.stdout);
        match output.lines().find(|line| line.starts_with("from seed")) {
            Some(tally) if done.status.success() => {
                println!("{}", if self.trace { &output } else { tally });
            }
            _ => bail!("{output}{}", String::from_utf8_lossy(&done.stderr)),
        }
        Ok(())
    }
}
