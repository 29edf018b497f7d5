//! `rankwise doctor`: what a job finds here, and what to change.

mod advice;
mod fabric;
mod facts;
mod gpus;
mod links;
mod report;
mod survey;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rankwise_collectives::{Options, ProcessGroup};
use rankwise_transport::launch::Launch;

use self::facts::Facts;
use self::survey::survey;
use crate::exit::SUCCESS;
use crate::run;

/// Somebody is watching, and shouldn't wait the usual ten minutes to hear that a rank is missing.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
#[command(after_long_help = include_str!("help.txt"))]
pub struct Args {
    /// Start this many local ranks. Without it, be one rank of the launcher's job.
    #[arg(short = 'n', long, value_name = "N", value_parser = run::count)]
    ranks: Option<usize>,

    /// Marks the ranks that -n started.
    #[arg(long, hide = true)]
    as_rank: bool,
}

pub fn main(args: &Args) -> Result<u8> {
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        return run::relaunch(ranks, false);
    }
    let launch = Launch::detect().map_err(|error| problem(error, advice::FIX_VARIABLE))?;
    let mine = Facts::collect();
    // This comes before joining, since it is most wanted when joining fails.
    if launch.as_ref().is_none_or(|launch| launch.rank == 0) {
        report::detected(&mut io::stdout().lock(), launch.as_ref(), &mine)?;
    }
    let mut options = Options::from_env().map_err(|error| problem(error, advice::FIX_VARIABLE))?;
    rankwise_debugger::Options::from_env().map_err(|error| problem(error, advice::FIX_VARIABLE))?;
    if !mine.variables.contains_key("RANKWISE_TIMEOUT") {
        options.timeout = TIMEOUT;
    }
    let group = ProcessGroup::from_env_with(options).map_err(|error| {
        let store = launch.as_ref().map(|launch| format!("\n  store: {}", launch.store));
        problem(format!("{error}{}", store.unwrap_or_default()), advice::for_joining(&error))
    })?;

    let survey = survey(&group, &mine, launch.as_ref())
        .map_err(|error| problem(error, advice::FIX_CONNECTION))?;
    if group.rank() == 0 {
        let out = &mut io::stdout().lock();
        report::surveyed(out, &survey)?;
        report::warnings(out, &advice::warnings(&survey))?;
        out.flush()?;
    }
    group.close()?;
    Ok(SUCCESS)
}

fn problem(what: impl std::fmt::Display, fix: &str) -> anyhow::Error {
    anyhow!("{what:#}\n  fix: {fix}")
}
