//! The debugger's page: its sources checked, and the page itself worked in browsers.

use std::process::Command;

use anyhow::Result;

use super::torch::{BACKEND, PROFILE};
use crate::lab::network::{Family, Network};
use crate::lab::peers::{BROWSERS, PAGE_LINTERS, TORCH};
use crate::lab::{Lab, Need, backend, peer_source};
use crate::shell::{root, run};

const CHROMIUM: Need = Need::Tool("chromium", "chromium");
const EXAMPLES: Need = Need::Examples(&["overflow", "deep"]);
pub const NEEDS: &[Need] = &[CHROMIUM, Need::Peer(BROWSERS), EXAMPLES];
pub const FIREFOX_NEEDS: &[Need] = &[Need::Peer(BROWSERS), EXAMPLES];
pub const HOSTS_NEEDS: &[Need] = &[CHROMIUM, Need::Peer(BROWSERS), EXAMPLES, Need::Hosts];
pub const TORCH_NEEDS: &[Need] = &[CHROMIUM, Need::Peer(BROWSERS), Need::Peer(TORCH), BACKEND];

pub fn lint(_: &Lab) -> Result<()> {
    let page = root().join("runtime/debugger/page");
    run(PAGE_LINTERS.command("biome").current_dir(&page).args(["ci", "--error-on-warnings"]))?;
    let mut compiler = PAGE_LINTERS.command("node");
    compiler.arg(PAGE_LINTERS.folder().join("lib/node_modules/typescript/bin/tsc"));
    run(compiler.arg("--project").arg(page.join("jsconfig.json")))
}

pub fn chromium(lab: &Lab) -> Result<()> {
    pytest(&mut BROWSERS.command("python"), lab, "not hosts and not torch")
}

pub fn firefox(lab: &Lab) -> Result<()> {
    pytest(BROWSERS.command("python").env("FIREFOX", BROWSERS.program("firefox")), lab, "firefox")
}

pub fn hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    // Entering a host's mounts leaves the working folder.
    let mut python = network.command(0, "env");
    python.arg("-C").arg(root()).arg(BROWSERS.program("python"));
    pytest(python.env("REMOTE_SHELL", network.remote_shell()), lab, "hosts")
}

pub fn torch(lab: &Lab) -> Result<()> {
    let mut python = backend::offer(BROWSERS.command("python"), PROFILE);
    pytest(python.env("TORCH_PYTHON", TORCH.program("python")), lab, "torch")
}

fn pytest(python: &mut Command, lab: &Lab, marks: &str) -> Result<()> {
    python.args(["-B", "-m", "pytest", "-q", "-x", "--tb=short", "-p", "no:cacheprovider"]);
    // A job finds its source lines from here.
    python.current_dir(root());
    run(python.args(["-m", marks]).arg(peer_source("tests/page")).env("PROGRAMS", lab.programs()))
}
