//! `cargo xtask package`: packs what would be published, and uses it as a stranger would.
//! Nothing is uploaded.

mod consumer;
mod crates;
mod environment;
mod manylinux;
pub mod prebuilt;
mod wheel;

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::lab::job::{number, reports};
use crate::shell::root;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMMAND: &str = "rankwise";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Part {
    /// The crates, and the command from them and from git.
    Crates,
    /// The wheel and the sdist, which are left in target/dist.
    Wheel,
}

pub fn main(only: Option<Part>) -> Result<()> {
    let mut summary = String::new();
    for part in only.map_or(vec![Part::Crates, Part::Wheel], |part| vec![part]) {
        let start = Instant::now();
        let said = match part {
            Part::Crates => crates::check()?,
            Part::Wheel => wheel::check()?,
        };
        summary += &format!("== {part:?}, in {} s\n{said}\n", start.elapsed().as_secs());
    }
    print!("{summary}");
    Ok(())
}

/// What is installed from here is the last commit.
fn git_url() -> String {
    format!("file://{}", root().display())
}

fn two_ranks(mut rankwise: Command) -> Command {
    rankwise.args(["run", "-n", "2", "--"]);
    rankwise
}

fn main_job(mut rankwise: Command) -> Result<()> {
    let rows = reports(rankwise.args(["bench", "allreduce", "-n", "2", "--json"]))?;
    ensure!(!rows.is_empty(), "the benchmark reported nothing");
    rows.iter().try_for_each(|row| {
        ensure!(row["ranks"] == 2 && number(row, "median_us")? > 0.0, "unexpected: {row}");
        Ok(())
    })
}
