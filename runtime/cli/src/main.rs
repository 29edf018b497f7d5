//! Launch, benchmark and diagnose rankwise jobs.

mod run;
mod status;
mod sys;
mod text;

use std::process::ExitCode;

use clap::Parser;

/// Launch, benchmark and diagnose rankwise jobs.
#[derive(Debug, Parser)]
#[command(name = "rankwise", version)]
enum Command {
    /// Start a program as the ranks of a job.
    Run(run::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
    };
    outcome.unwrap_or_else(|error| status::report(&error)).into()
}
