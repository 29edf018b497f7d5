//! A job whose loss turns into NaN on every rank, for something that happened on one.
//!
//! ```sh
//! cargo build --release -p rankwise -p rankwise-debugger --bins --example overflow
//! target/release/rankwise run -n 2 -- target/release/examples/overflow
//! ```
//!
//! Run it again with `RANKWISE_WATCH=nan`, or with `RANKWISE_DEBUGGER` set to the address that
//! `rankwise debug` prints.

mod job;

use std::process::ExitCode;

use rankwise_debugger::Debugger;
use rankwise_runtime::ProcessGroup;

fn run() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let world = ProcessGroup::from_env()?;
    let losses = job::train(&world, &Debugger::from_env()?, 10)?;
    for (step, loss) in (1..).zip(losses).filter(|_| world.rank() == 0) {
        println!("step {step:>2}   loss {loss:.4}");
    }
    Ok(world.close()?)
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
