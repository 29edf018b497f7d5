//! Development tasks for the rankwise workspace.

mod layering;
mod shell;

use anyhow::Result;
use clap::Parser;

use crate::shell::{cargo, run};

/// Development tasks for the rankwise workspace.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every crate's tests and doc tests, with all features.
    Test {
        /// Passed on to `cargo test`, such as part of a test's name.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Check formatting, the layering of the crates, clippy and rustdoc.
    Lint,
}

const EVERYTHING: [&str; 3] = ["--workspace", "--all-features", "--locked"];

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test { args } => {
            run(cargo().arg("test").args(EVERYTHING).arg("--no-fail-fast").args(args))
        }
        Task::Lint => lint(),
    }
}

fn lint() -> Result<()> {
    run(cargo().args(["fmt", "--all", "--check"]))?;
    layering::check(shell::root())?;
    run(cargo().arg("clippy").args(EVERYTHING).args(["--all-targets", "--", "-D", "warnings"]))?;
    run(cargo().arg("doc").args(EVERYTHING).arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings"))
}
