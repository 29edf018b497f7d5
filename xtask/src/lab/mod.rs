//! What `interop` and `bench` both need: outside programs, our own, and hosts to run them on.

pub mod backend;
pub mod job;
pub mod network;
pub mod onnx;
pub mod peers;
pub mod sandbox;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use self::peers::Peer;
use crate::shell::{cargo, output, root};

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

    /// A benchmark's [`Need::Example`], or one of a suite's [`Need::Examples`].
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

/// Something that a suite or a benchmark cannot run without.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// Installed on first use.
    Peer(Peer),
    /// Our PyTorch backend, built with this cargo profile. It must follow `Peer(TORCH)`.
    Backend(&'static str),
    /// A program on `PATH`, and the Debian package that has it.
    Tool(&'static str, &'static str),
    /// The right to make network namespaces.
    Hosts,
    /// The right to act as other users.
    Root,
    /// An example of the runtime or the debugger, which is built for release.
    Example(&'static str),
    /// Examples of any crate, which are built as they are for the tests.
    Examples(&'static [&'static str]),
    /// A folder of the ONNX peer, downloaded on first use.
    OnnxFiles(&'static str),
    /// Targets for [`test_command`], built beforehand, as a sandbox has no network.
    Tests(&'static [&'static str]),
}

/// `cargo test` of some targets, or all. One choice of packages lets every use share one build.
pub fn test_command(targets: &[&str]) -> Command {
    let mut command = cargo();
    // That one runs only inside Python, so `interop` tests it.
    command.arg("test").args(crate::EVERYTHING).arg("--exclude=rankwise-torch").args(targets);
    command
}

/// Installs what `needs` lack, or says why this machine cannot meet them.
pub fn obstacle(needs: &[Need]) -> Result<Option<String>> {
    let missing = needs.iter().find_map(|need| match *need {
        Need::Peer(peer) if !peer.is_installed() && !has_tool("micromamba") => {
            Some(format!("micromamba is not on PATH, so {} cannot be installed", peer.name))
        }
        Need::Tool(tool, package) if !has_tool(tool) => {
            Some(format!("{tool} is not on PATH; install {package}"))
        }
        Need::Hosts => sandbox::obstacle().map(str::to_owned),
        Need::Root if !rustix::process::geteuid().is_root() => {
            Some("only root can act as two users".into())
        }
        _ => None,
    });
    for need in needs.iter().filter(|_| missing.is_none()) {
        match need {
            Need::Peer(peer) => peer.install()?,
            Need::Backend(profile) => backend::install(profile)?,
            Need::OnnxFiles(folder) => onnx::fetch(folder)?,
            Need::Tests(targets) => {
                output(test_command(targets).args(["--no-run", "--quiet"]))?;
            }
            Need::Examples(names) => {
                let mut build = cargo();
                build.arg("build").args(crate::EVERYTHING).arg("--exclude=rankwise-torch");
                output(build.args(names.iter().map(|name| format!("--example={name}"))))?;
            }
            Need::Example(name) => {
                let build = ["build", "--locked", "--release", "--example", name];
                output(
                    cargo()
                        .args(build)
                        .args(["--package=rankwise-runtime", "--package=rankwise-debugger"]),
                )?;
            }
            Need::Tool(..) | Need::Hosts | Need::Root => {}
        }
    }
    Ok(missing)
}

fn has_tool(name: &str) -> bool {
    let mut lookup = Command::new("sh");
    lookup.args(["-c", "command -v \"$0\"", name]).stdout(Stdio::null());
    lookup.status().is_ok_and(|status| status.success())
}

/// The items that `wanted` names, or all if it is empty. `torch` also names `torch-job`.
pub fn select<'a, T>(
    all: &'a [T],
    name_of: fn(&T) -> &'static str,
    wanted: &[String],
) -> Result<Vec<&'a T>> {
    let matches = |item: &T, wanted: &String| {
        let rest = name_of(item).strip_prefix(wanted.as_str());
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    if let Some(unknown) = wanted.iter().find(|name| !all.iter().any(|item| matches(item, name))) {
        let names: Vec<_> = all.iter().map(name_of).collect();
        anyhow::bail!("nothing is named {unknown:?}; choose from {}", names.join(", "));
    }
    let is_wanted = |item: &&T| wanted.is_empty() || wanted.iter().any(|name| matches(item, name));
    Ok(all.iter().filter(is_wanted).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_selects_itself_and_its_family() {
        let all = ["torch-job", "torch-store", "torchrun"];
        let chosen = |name: &str| select(&all, |name| name, &[name.into()]);
        assert_eq!(chosen("torch").unwrap(), [&"torch-job", &"torch-store"]);
        assert_eq!(chosen("torchrun").unwrap(), [&"torchrun"]);
        assert!(chosen("tor").unwrap_err().to_string().contains("choose from torch-job, "));
    }

    #[test]
    fn a_missing_tool_is_an_obstacle() {
        let needs = [Need::Tool("sh", "dash"), Need::Tool("no-such-tool", "some-package")];
        assert_eq!(obstacle(&needs[..1]).unwrap(), None);
        let reason = obstacle(&needs).unwrap().unwrap();
        assert_eq!(reason, "no-such-tool is not on PATH; install some-package");
    }
}
