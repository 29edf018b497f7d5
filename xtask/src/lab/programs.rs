//! Our own programs, and the sources of the peers'.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{EVERYTHING, cargo, output, root};

/// Our programs, once built, and a folder for files that are thrown away afterwards.
#[derive(Debug, clap::Args)]
pub struct Lab {
    #[arg(long)]
    programs: PathBuf,
    #[arg(long)]
    pub scratch: PathBuf,
}

impl Lab {
    pub fn new(programs: &Path, scratch: &Path) -> Self {
        Self { programs: programs.into(), scratch: scratch.into() }
    }

    /// Cargo's folder of programs.
    pub fn programs(&self) -> &Path {
        &self.programs
    }

    /// The `rankwise` command.
    pub fn rankwise(&self) -> PathBuf {
        self.programs.join("rankwise")
    }

    /// The program in `xtask/probe`, which is one rank of a job.
    pub fn probe(&self) -> PathBuf {
        self.programs.join("probe")
    }

    /// A benchmark's [`Need::Example`](super::Need::Example), or one of a suite's [`Need::Examples`](super::Need::Examples).
    pub fn example(&self, name: &str) -> PathBuf {
        self.programs.join("examples").join(name)
    }

    /// `rankwise run`, lacking only the program.
    pub fn run(&self, ranks: usize) -> Command {
        let mut command = Command::new(self.rankwise());
        command.args(["run", "-n", &ranks.to_string(), "--"]);
        command
    }
}

/// Builds our programs with a cargo profile, and returns their folder.
pub fn build(profile: &str) -> Result<PathBuf> {
    let mut build = cargo();
    build.args(["build", "--locked", "--profile", profile]);
    let programs = executables(build.args(["--package=rankwise", "--package=rankwise-probe"]))?;
    let folder = programs.first().and_then(|program| program.parent());
    Ok(folder.context("cargo built no program")?.to_owned())
}

/// Runs a cargo command that builds, and returns the programs that it made or found fresh.
pub fn executables(build: &mut Command) -> Result<Vec<PathBuf>> {
    let messages = output(build.arg("--message-format=json-render-diagnostics"))?;
    let programs = messages.lines().filter_map(|line| {
        let message: Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    });
    Ok(programs.collect())
}

/// A file of `xtask/peers`.
pub fn peer_source(name: &str) -> PathBuf {
    root().join("xtask/peers").join(name)
}

/// `cargo test` of some targets, or all. One choice of packages lets every use share one build.
pub fn test_command(targets: &[&str]) -> Command {
    let mut command = cargo();
    // That one runs only inside Python, so `interop` tests it.
    command.arg("test").args(EVERYTHING).arg("--exclude=rankwise-torch").args(targets);
    command
}
