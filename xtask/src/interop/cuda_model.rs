//! The tests that need a GPU, run from a bundle against the model in `xtask/peers/cuda`.
//! This shows that the code calls NVIDIA's libraries as the model expects, and nothing about hardware.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use super::torch::{self, BACKEND};
use crate::gpu_bundle::{self, SCRIPT};
use crate::lab::job::reports;
use crate::lab::peers::{CUDA_HEADERS, TORCH};
use crate::lab::{Lab, Need, backend, peer_source};
use crate::shell::{output, run};

pub const NEEDS: &[Need] = &[Need::Peer(CUDA_HEADERS), Need::Tests(gpu_bundle::TESTS)];
pub const BACKEND_NEEDS: &[Need] = &[Need::Peer(CUDA_HEADERS), Need::Peer(TORCH), BACKEND];

const PARTS: [&str; 3] = ["tests", "two-cards", "injected"];
const BACKEND_TESTS: [&str; 2] =
    ["tests/torch_backend/test_cuda.py", "tests/torch_backend/test_cuda_training.py"];

/// The names under which the one library is looked for.
const NAMES: [&str; 7] = [
    "libcuda.so",
    "libcuda.so.1",
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libnccl.so.2",
    "libnvrtc.so.13",
    "libnvrtc-builtins.so.13.0",
];

/// For a library that uses NVIDIA's headers.
fn compiler() -> Command {
    let mut compiler = Command::new("g++");
    compiler.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-isystem"]);
    compiler.arg(CUDA_HEADERS.folder().join("targets/x86_64-linux/include"));
    compiler
}

fn build_model(folder: &Path) -> Result<()> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(peer_source("cuda"))? {
        sources.extend(Some(entry?.path()).filter(|it| it.extension() == Some("cpp".as_ref())));
    }
    let mut compiler = compiler();
    compiler.args(["-std=c++17", "-O1", "-fwrapv", "-Wl,-z,nodelete,-Bsymbolic"]);
    run(compiler.args(sources).arg("-o").arg(folder.join("libmodel.so")))?;
    NAMES.iter().try_for_each(|name| Ok(symlink("libmodel.so", folder.join(name))?))
}

/// Has `command` find the model, whose kernels must never reach the user's cache.
fn on_model(lab: &Lab, mut command: Command) -> Command {
    command.env("LD_LIBRARY_PATH", &lab.scratch).env("XDG_CACHE_HOME", lab.scratch.join("cache"));
    command
}

pub fn tests(lab: &Lab) -> Result<()> {
    let bundle = lab.scratch.join("bundle");
    build_model(&lab.scratch)?;
    gpu_bundle::gather_tests(&bundle)?;
    let script = || on_model(lab, Command::new(bundle.join(SCRIPT)));
    run(script().args(PARTS))?;
    run(script().args(PARTS).env("CUDA_DEVICE_MAX_CONNECTIONS", "1"))
}

/// The command with the feature `cuda`, as building the tests leaves it. Its benchmarks check their results.
pub fn command(lab: &Lab) -> Result<()> {
    build_model(&lab.scratch)?;
    let rankwise = |words: &str| {
        let mut command = on_model(lab, Command::new(lab.rankwise()));
        command.args(words.split(' '));
        command
    };
    let report = output(rankwise("doctor").env("CUDA_MODEL_CONTEXTS", "none"))?;
    ensure!(
        report.contains("cuda:3") && report.contains("Nothing to change"),
        "doctor said {report}"
    );
    // The ranks share a card and stage, or have one each and use NCCL.
    for (device, nccl) in [("cuda:0", false), ("cuda", true)] {
        let words = format!("bench allreduce -n 2 --sizes 8,3M --json --device {device}");
        let rows = reports(&mut rankwise(&words))?;
        let is_right = rows.len() == 2 && rows.iter().all(|row| row["nccl"] == nccl);
        ensure!(is_right, "{words} reported {rows:?}");
    }
    let rows = reports(&mut rankwise("bench fusion --elements 4096 --json --device cuda:0"))?;
    ensure!(rows.len() >= 4, "bench fusion reported {rows:?}");
    Ok(())
}

/// The PyTorch backend's CUDA tests, with the "cuda" tensors of `xtask/peers/cuda/torch`.
pub fn backend(lab: &Lab) -> Result<()> {
    build_model(&lab.scratch)?;
    let (sources, home) = (peer_source("cuda/torch"), TORCH.folder());
    let mut compiler = compiler();
    compiler.args(["-std=c++20", "-isystem"]).arg(home.join("include"));
    compiler.arg(sources.join("library.cpp")).arg("-o").arg(lab.scratch.join("libmodel_torch.so"));
    compiler.arg("-L").arg(&lab.scratch).arg("-L").arg(home.join("lib"));
    compiler.args(["-lmodel", "-ltorch_cpu", "-lc10", "-Xlinker", "-rpath", "-Xlinker"]);
    run(compiler.arg(home.join("lib")))?;

    // It compiles no kernel, and finds the C++ backend in the usual cache.
    let mut pytest = torch::pytest(TORCH);
    pytest.env("LD_LIBRARY_PATH", &lab.scratch).env("OMP_NUM_THREADS", "1");
    pytest.env("PYTHONPATH", env::join_paths([sources, backend::folder(torch::PROFILE)])?);
    let summary = output(pytest.args(BACKEND_TESTS))?;
    ensure!(!summary.contains("skipped"), "the model was not found: {summary}");
    Ok(())
}
