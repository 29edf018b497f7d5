//! Development tasks for the rankwise workspace.

mod bench;
#[cfg(test)]
mod configuration;
mod gpu_bundle;
mod interop;
mod lab;
mod layering;
mod manual;
mod package;
mod semver;
mod shell;
mod soak;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::lab::Lab;
use crate::shell::{EVERYTHING, cargo, run};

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
    /// Check formatting, the layering of crates and modules, clippy and rustdoc.
    Lint {
        /// Check only the imports inside the crates in these folders [default: all], and build nothing.
        #[arg(long, value_name = "FOLDER", num_args = 0..)]
        imports: Option<Vec<String>>,
    },
    /// Test against real launchers and PyTorch, and across network namespaces.
    Interop(interop::Args),
    /// Time rankwise beside MPI and Gloo, and write docs/performance.md.
    Bench(bench::Args),
    /// Inject many random faults, and watch for leaks over a long run.
    Soak(soak::Soak),
    /// Pack the crates and the wheel, and use each from outside the checkout. Publishes nothing.
    Package {
        /// Only this part [default: both].
        part: Option<package::Part>,
    },
    /// Compare the libraries' API with the first release's, using cargo-semver-checks.
    Semver,
    /// Gather what needs a GPU or many cores in a folder that needs no Rust and no network.
    GpuBundle {
        /// The folder, which is replaced if it is an earlier bundle [default: target/gpu-bundle].
        #[arg(long)]
        out: Option<PathBuf>,
        /// Gather only the benchmarks for many cores.
        #[arg(long)]
        no_gpu: bool,
    },
    /// What a bundle runs on many cores.
    #[command(hide = true)]
    ManyCores(bench::many_cores::Args),
    /// What `interop` runs in a sandbox.
    #[command(hide = true)]
    Suite {
        name: String,
        #[command(flatten)]
        lab: Lab,
    },
    /// What `soak elastic` runs in a sandbox.
    #[command(hide = true)]
    ElasticSeed {
        seed: u64,
        #[command(flatten)]
        lab: Lab,
    },
    /// What `bench` runs in a sandbox.
    #[command(hide = true)]
    Benchmark {
        name: String,
        #[command(flatten)]
        lab: Lab,
        #[arg(long)]
        rounds: usize,
    },
}

fn main() -> Result<ExitCode> {
    match Task::parse() {
        Task::Test { args } => run(lab::test_command(&[]).arg("--no-fail-fast").args(args))?,
        Task::Lint { imports: None } => lint()?,
        Task::Lint { imports: Some(folders) } => layering::check_imports(shell::root(), &folders)?,
        Task::Interop(args) => return interop::main(&args),
        Task::Bench(args) => bench::main(&args)?,
        Task::Soak(soak) => soak.run()?,
        Task::Package { part } => package::main(part)?,
        Task::Semver => semver::main()?,
        Task::GpuBundle { out, no_gpu } => gpu_bundle::main(out, !no_gpu)?,
        Task::ManyCores(args) => bench::many_cores::main(&args)?,
        Task::Suite { name, lab } => interop::run_suite(&name, &lab)?,
        Task::ElasticSeed { seed, lab } => soak::elastic::run_seed(seed, &lab)?,
        Task::Benchmark { name, lab, rounds } => bench::run_benchmark(&name, &lab, rounds)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn lint() -> Result<()> {
    run(cargo().args(["fmt", "--all", "--check"]))?;
    layering::check(shell::root())?;
    run(cargo().arg("clippy").args(EVERYTHING).args(["--all-targets", "--", "-D", "warnings"]))?;
    run(cargo().arg("doc").args(EVERYTHING).arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings"))
}
