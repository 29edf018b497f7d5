//! Elastic jobs whose ranks are killed, frozen, cut off and added. Each seed has a sandbox.
//!
//! A seed is a job of real processes that meets 20 faults, up to four at once, aimed at recoveries,
//! deadlines and transfers of the state. One member always lives, and a majority is there or comes
//! back. The checks are that:
//!
//! - every step, on every process, has the samples of an undisturbed rank, and `f64` weights within
//!   1e-8 of that rank's;
//! - all processes that go on from a step have the same bits for it, so two sides never both train;
//! - a majority goes on during a freeze or a partition, and afterwards every living process is a
//!   member again;
//! - the job ends, and all processes exit with status 0 and the same state.
//!
//! A seed that fails keeps its log, and prints the command that runs its faults again.

mod job;
mod ledger;
mod plan;
mod tally;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use self::plan::{Burst, FAULTS_A_SEED, Fault, Plan, Wait};
pub use self::tally::Tally;
use crate::lab::{self, Lab, Need, sandbox};

pub const NEEDS: &[Need] = &[Need::Hosts, Need::Tool("nft", "nftables")];
pub const SEEDS: u32 = 1000 / FAULTS_A_SEED as u32;

const SEED_LIMIT: Duration = Duration::from_secs(900);
/// Where a seed leaves its [`Tally`], in the scratch folder.
const TALLY_FILE: &str = "tally.json";

/// Builds our programs, and returns their folder.
pub fn prepare() -> Result<std::path::PathBuf> {
    if let Some(reason) = lab::obstacle(NEEDS)? {
        bail!(reason);
    }
    lab::build("dev")
}

/// Runs a seed in a sandbox. Unless its log is `shown`, that is kept in a file if the seed fails.
pub fn supervise(programs: &Path, seed: u64, is_shown: bool) -> Result<Tally> {
    let scratch = tempfile::tempdir()?;
    let lab = Lab::new(programs, scratch.path());
    let mut command = sandbox::command("elastic-seed", &seed.to_string(), &lab)?;
    let log = tempfile::Builder::new().prefix(&format!("elastic-{seed}-")).tempfile()?;
    if !is_shown {
        command.stderr(log.reopen()?);
    }
    if let Err(error) = sandbox::supervise(&mut command, SEED_LIMIT, true) {
        let text = fs::read_to_string(&log)?;
        let cause = text.lines().rfind(|line| line.starts_with("Error: ")).unwrap_or_default();
        bail!(
            "seed {seed} failed ({error}). {cause}\n  its log: {}\n  to replay it: \
             cargo xtask soak elastic --seed {seed} --count 1 --trace",
            log.keep()?.1.display()
        );
    }
    Ok(serde_json::from_slice(&fs::read(lab.scratch.join(TALLY_FILE))?)?)
}

/// Runs a seed in this process.
pub fn run_seed(seed: u64, lab: &Lab) -> Result<()> {
    let tally = job::run(lab, &Plan::random(seed))?;
    fs::write(lab.scratch.join(TALLY_FILE), serde_json::to_vec(&tally)?).context("no tally")
}

/// One fault of each kind, which the job survives however slow the machine is.
pub fn short_run(lab: &Lab) -> Result<()> {
    let now = Wait::For(Duration::ZERO);
    let burst = |faults: &[(Wait, Fault)], hold| Burst { faults: faults.into(), hold };
    let bursts = vec![
        burst(&[(now, Fault::Cut(0..1))], Wait::Progress),
        // Neither half may go on.
        burst(&[(now, Fault::Cut(2..4))], Wait::For(Duration::from_secs(5))),
        burst(&[(now, Fault::Join(3)), (Wait::Transfer(Duration::ZERO), Fault::Kill(1))], now),
        burst(&[(now, Fault::Freeze(2, None))], Wait::Progress),
        burst(&[(now, Fault::Terminate(3))], now),
    ];
    let plan = Plan {
        founders: &[1, 1, 1, 1],
        transport: "auto",
        samples: 100,
        program: vec!["--ballast=9000000", "--all-reduce"],
        local_steps: None,
        timeout: Duration::from_secs(2),
        bursts,
    };
    eprintln!("{}", job::run(lab, &plan)?);
    Ok(())
}

/// Partitions during local steps. A side that went on alone would never end with the others' weights.
pub fn local_steps_run(lab: &Lab) -> Result<()> {
    let now = Wait::For(Duration::ZERO);
    let cut = |hosts, hold| Burst { faults: vec![(now, Fault::Cut(hosts))], hold };
    let plan = Plan {
        founders: &[1, 1, 1, 1],
        transport: "auto",
        samples: 100,
        program: Vec::new(),
        local_steps: Some(6),
        timeout: Duration::from_secs(1),
        bursts: vec![cut(0..1, Wait::Progress), cut(2..4, Wait::For(Duration::from_secs(5)))],
    };
    job::run(lab, &plan).map(drop)
}
