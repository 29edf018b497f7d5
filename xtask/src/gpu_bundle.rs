//! `cargo xtask gpu-bundle`: the tests and benchmarks that need a GPU, in a folder that can be
//! copied to a machine with no Rust toolchain and no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::lab::peers::{NEWEST_TORCH, OLDEST_TORCH, TORCH};
use crate::lab::{self, backend, peer_source, test_command};
use crate::package::prebuilt::{self, Torch};
use crate::shell::{cargo, output, root, run};

const MAX_BYTES: u64 = 50 << 20;
/// The script that runs everything, by which a bundle is also recognised.
pub const SCRIPT: &str = "run.sh";
/// Those of the tests' programs are the ones that CI builds too.
pub const TESTS: &[&str] = &["--tests"];
/// A program that has tests for a GPU has some that match one of these.
const FILTERS: [&str; 2] = ["gpu::", "cuda::provider::"];

pub fn main(out: Option<PathBuf>) -> Result<()> {
    let folder = out.unwrap_or_else(|| root().join("target/gpu-bundle"));
    let is_empty = fs::read_dir(&folder).map_or(true, |mut entries| entries.next().is_none());
    if !is_empty {
        let is_bundle = folder.join(SCRIPT).is_file() && folder.join("gpu-tests").is_dir();
        ensure!(is_bundle, "{} is neither empty nor a bundle", folder.display());
        fs::remove_dir_all(&folder)?;
    }
    gather_tests(&folder)?;

    let mut build = cargo();
    build.args(["build", "--locked", "--release", "--package=rankwise", "--features=cuda"]);
    let command = lab::executables(&mut build)?.pop().context("cargo built no program")?;
    strip(&command, &folder.join("rankwise"))?;

    TORCH.install()?;
    backend::install("release")?;
    let copy =
        |from: PathBuf, to: &str| run(Command::new("cp").arg("-R").arg(from).arg(folder.join(to)));
    copy(backend::folder("release"), "python")?;
    let torches = [OLDEST_TORCH, TORCH, NEWEST_TORCH].map(Torch::install);
    prebuilt::add(&folder.join("python"), &torches.into_iter().collect::<Result<Vec<_>>>()?)?;
    copy(backend::source().join("tests"), "torch-tests")?;
    for script in ["fusion_bench.py", "torch_bench.py"] {
        copy(peer_source(script), script)?;
    }

    let bytes = size(&folder)?;
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    ensure!(bytes < MAX_BYTES, "the bundle has {mebibytes:.1} MiB, over {}", MAX_BYTES >> 20);
    println!("{} has {mebibytes:.1} MiB. Copy it, and start {SCRIPT} in it.", folder.display());
    Ok(())
}

/// Puts the script in `folder`, with every test program that has tests for a GPU.
pub fn gather_tests(folder: &Path) -> Result<()> {
    let tests = folder.join("gpu-tests");
    fs::create_dir_all(&tests)?;
    fs::copy(peer_source("gpu_bundle.sh"), folder.join(SCRIPT))?;
    for program in lab::executables(test_command(TESTS).arg("--no-run"))? {
        // Cargo also names the packages' own programs, which lie one folder up.
        if !program.parent().is_some_and(|folder| folder.ends_with("deps")) {
            continue;
        }
        let listed = output(Command::new(&program).args(["--list", "--ignored"]).args(FILTERS))?;
        if listed.contains(": test") {
            let copy = tests.join(program.file_name().context("a program has no name")?);
            strip(&program, &copy)?;
            // Together they would fill the bundle. The script unpacks them.
            run(Command::new("gzip").arg(copy))?;
        }
    }
    Ok(())
}

fn strip(program: &Path, to: &Path) -> Result<()> {
    run(Command::new("strip").arg("-o").arg(to).arg(program))
}

fn size(path: &Path) -> Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum()
    } else {
        Ok(path.metadata()?.len())
    }
}
