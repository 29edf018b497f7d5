//! What is installed, and the jobs that try it.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::lab::job::{number, reports};
use crate::shell::root;

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) const COMMAND: &str = "rankwise";

/// What is installed from here is the last commit.
pub(super) fn git_url() -> String {
    format!("file://{}", root().display())
}

pub(super) fn two_ranks(mut rankwise: Command) -> Command {
    rankwise.args(["run", "-n", "2", "--"]);
    rankwise
}

pub(super) fn main_job(mut rankwise: Command) -> Result<()> {
    let rows = reports(rankwise.args(["bench", "allreduce", "-n", "2", "--json"]))?;
    ensure!(!rows.is_empty(), "the benchmark reported nothing");
    rows.iter().try_for_each(|row| {
        ensure!(row["ranks"] == 2 && number(row, "median_us")? > 0.0, "unexpected: {row}");
        Ok(())
    })
}
