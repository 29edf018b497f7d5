//! The PyTorch backend, against our tests and PyTorch's own.

use std::process::Command;
use std::{env, path};

use anyhow::{Context, Result};
use serde_json::json;

use super::expect::expect;
use crate::lab::job::all_reports;
use crate::lab::network::{Family, Network};
use crate::lab::peers::{Peer, TORCH, TORCHFT};
use crate::lab::{Lab, backend, peer_source};
use crate::shell::{output, root, run};

pub const PROFILE: &str = "dev";
pub const BACKEND: crate::lab::Need = crate::lab::Need::Backend(PROFILE);
const COMPARE: &str = "tests/upstream/compare.py";

fn python(peer: Peer) -> Command {
    let mut python = backend::offer(peer.command("python"), PROFILE);
    python.current_dir(backend::source());
    python
}

pub fn pytest(peer: Peer) -> Command {
    let mut python = python(peer);
    python.args(["-m", "pytest", "--quiet", "-p", "no:cacheprovider"]);
    python
}

/// The C++ half compiles without a warning.
pub fn lint(peer: Peer) -> Result<()> {
    let script = "import pathlib, torch; from rankwise._library import flags; \
                  print(*flags(pathlib.Path(torch.__file__).parent), sep='\\n')";
    let flags = output(python(peer).args(["-c", script]))?;
    let mut compiler = Command::new("c++");
    compiler.arg(backend::source().join("python/rankwise/c10d/backend.cpp")).args(flags.lines());
    run(compiler.args(["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]))
}

/// Our tests.
pub fn tests(peer: Peer) -> Result<()> {
    run(pytest(peer).arg("tests/torch_backend"))
}

/// A job under `rankwise debug`.
pub fn debugger(lab: &Lab) -> Result<()> {
    run(pytest(TORCH).arg("tests/debugger").env("PROGRAMS", lab.programs()))
}

/// Our group for torchft, under torchft's own tests and under its Manager through a kill.
pub fn torchft() -> Result<()> {
    run(pytest(TORCHFT).arg("tests/torchft"))
}

/// PyTorch's `distributed_test.py`.
pub fn upstream(peer: Peer, sizes: &[usize]) -> Result<()> {
    sizes
        .iter()
        .try_for_each(|size| run(python(peer).args([COMPARE, "--ranks", &size.to_string()])))
}

/// The tests that are only in PyTorch's sources, for which a variable names the folder.
pub fn sources() -> Result<()> {
    let folder = env::var_os("PYTORCH_SOURCES").filter(|it| !it.is_empty());
    let folder = folder.context("set PYTORCH_SOURCES to a folder of PyTorch's sources")?;
    run(python(TORCH).args([COMPARE, "--sources"]).arg(path::absolute(folder)?))
}

/// The numbers that the runtime's optimisers are tested against are `torch.optim`'s.
pub fn optimizer_numbers() -> Result<()> {
    let numbers = root().join("runtime/tests/graph/samples/torch-optim.json");
    run(TORCH.command("python").arg(peer_source("tests/optimizer_numbers.py")).arg(numbers))
}

/// DDP, subgroups and `rankwise.optim` on two hosts, under torchrun.
pub fn hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let agents = (0..2).map(|host| {
        let mut agent = backend::offer(network.command(host, TORCH.program("torchrun")), PROFILE);
        agent.args(["--nnodes=2", "--nproc-per-node=2", "--master-addr=h0"]);
        agent
            .arg(format!("--node-rank={host}"))
            .arg(backend::source().join("tests/torch_backend/job.py"));
        agent.arg("hosts").arg(&lab.scratch);
        agent
    });
    let mut found = all_reports(agents)?;
    found.sort_by_key(|report| report["rank"].as_u64());
    let expected = (0..4).map(|rank| {
        let first = f64::from(rank % 2);
        let (across, optimized) = ([first, first + 2.0], [-9.1875, 2.8125]);
        json!({"rank": rank, "gradient": 1.5, "across": across, "optimized": optimized})
    });
    expect(&found.into(), &expected.collect())
}
