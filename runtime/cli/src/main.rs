//! Launch, benchmark and diagnose rankwise jobs.

mod bench;
mod debug;
mod doctor;
mod exit;
mod group;
mod infer;
mod place;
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
    /// Check a collective operation or the fused kernels, then time them.
    Bench(bench::Command),
    /// Check the launcher, hosts and network that a job would get, and suggest fixes.
    Doctor(doctor::Args),
    /// Show where each rank of your running jobs is, also when they hang.
    Status(status::Args),
    /// Run an ONNX model on .npy, .npz or safetensors files.
    Infer(infer::Args),
    /// Serve the debugger, to which jobs attach, and its page.
    Debug(debug::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(&args),
        Command::Doctor(args) => doctor::main(&args),
        Command::Status(args) => status::main(&args),
        Command::Infer(args) => infer::main(&args),
        Command::Debug(args) => debug::main(&args),
    };
    outcome.unwrap_or_else(|error| exit::report(&error)).into()
}
