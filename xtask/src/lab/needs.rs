//! What a suite or a benchmark needs, and how it gets that.

use anyhow::Result;

use super::peers::{FRAMEWORKS, ONNX, Peer};
use super::programs::test_command;
use super::{backend, guest, onnx, sandbox};
use crate::shell::{EVERYTHING, cargo, has_tool, output};

/// Something that a suite or a benchmark cannot run without.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// Installed on first use.
    Peer(Peer),
    /// Our PyTorch backend, built with this cargo profile. It must follow `Peer(TORCH)`.
    Backend(&'static str),
    /// The sources of every crate in `Cargo.lock`, downloaded beforehand.
    Crates,
    /// A program on `PATH`, and the Debian package that has it.
    Tool(&'static str, &'static str),
    /// The right to make network namespaces.
    Hosts,
    /// The kernel of an emulated guest, downloaded on first use.
    Guest,
    /// The right to act as other users.
    Root,
    /// An example of the runtime or the debugger, which is built for release.
    Example(&'static str),
    /// Examples of any crate, which are built as they are for the tests.
    Examples(&'static [&'static str]),
    /// A folder of the ONNX peer, downloaded on first use.
    OnnxFiles(&'static str),
    /// A model of Hugging Face, downloaded into its cache. It must follow `Peer(FRAMEWORKS)`.
    Model(&'static str),
    /// Targets for [`test_command`], built beforehand, as a sandbox has no network.
    Tests(&'static [&'static str]),
}

pub const WITH_MINILM: &[Need] = &[Need::Peer(ONNX), Need::OnnxFiles(onnx::MINILM)];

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
            Need::Crates => drop(output(cargo().args(["fetch", "--locked", "--quiet"]))?),
            Need::Guest => guest::install()?,
            Need::OnnxFiles(folder) => onnx::fetch(folder)?,
            Need::Model(name) => {
                let mut download = FRAMEWORKS.command("hf");
                download.args(["download", "--quiet", name]).env("HF_HUB_DISABLE_TELEMETRY", "1");
                let files =
                    ["config.json", "generation_config.json", "tokenizer*", "*.safetensors"];
                output(download.args(files.map(|pattern| format!("--include={pattern}"))))?;
            }
            Need::Tests(targets) => {
                output(test_command(targets).args(["--no-run", "--quiet"]))?;
            }
            Need::Examples(names) => {
                let mut build = cargo();
                build.arg("build").args(EVERYTHING).arg("--exclude=rankwise-torch");
                output(build.args(names.iter().map(|name| format!("--example={name}"))))?;
            }
            Need::Example(name) => {
                let build = ["build", "--locked", "--release", "--example", name];
                output(
                    cargo()
                        .args(build)
                        .args(["--package=rankwise-runtime", "--package=rankwise-watch"]),
                )?;
            }
            Need::Tool(..) | Need::Hosts | Need::Root => {}
        }
    }
    Ok(missing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_tool_is_an_obstacle() {
        let needs = [Need::Tool("sh", "dash"), Need::Tool("no-such-tool", "some-package")];
        assert_eq!(obstacle(&needs[..1]).unwrap(), None);
        let reason = obstacle(&needs).unwrap().unwrap();
        assert_eq!(reason, "no-such-tool is not on PATH; install some-package");
    }
}
