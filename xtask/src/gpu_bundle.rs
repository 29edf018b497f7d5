//! `cargo xtask gpu-bundle`: the tests and benchmarks that need a GPU or many cores, in a folder
//! that can be copied to a machine with no Rust toolchain and no network.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::lab::peers::{NEWEST_TORCH, OLDEST_TORCH, TORCH};
use crate::lab::{self, backend, mpi, peer_source, test_command};
use crate::package::prebuilt::{self, Torch};
use crate::shell::{cargo, output, root, run, strip};

const MAX_BYTES: u64 = 50 << 20;
/// The script that runs everything, by which a bundle is also recognised.
pub const SCRIPT: &str = "run.sh";
/// All but the scripts. `run.sh` unpacks it.
const ARCHIVE: &str = "programs.tar.xz";
/// Those of the tests' programs are the ones that CI builds too.
pub const TESTS: &[&str] = &["--tests"];
/// A program that has tests for a GPU has some that match one of these.
const FILTERS: [&str; 2] = ["gpu::", "cuda::provider::"];

pub fn main(out: Option<PathBuf>, with_gpu: bool) -> Result<()> {
    let folder = path::absolute(out.unwrap_or_else(|| root().join("target/gpu-bundle")))?;
    let is_empty = fs::read_dir(&folder).map_or(true, |mut entries| entries.next().is_none());
    if !is_empty {
        let is_bundle = folder.join(SCRIPT).is_file() && folder.join("torch_bench.py").is_file();
        ensure!(is_bundle, "{} is neither empty nor a bundle", folder.display());
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    let copy =
        |from: PathBuf, to: &str| run(Command::new("cp").arg("-R").arg(from).arg(folder.join(to)));
    copy(peer_source("gpu_bundle.sh"), SCRIPT)?;
    for script in
        ["fusion_bench.py", "nccl_bench.py", "torch_bench.py", "train_bench.py", "wrappers.py"]
    {
        copy(peer_source(script), script)?;
    }
    let mut packed = vec!["rankwise", "xtask", "python", "peers"];
    if with_gpu {
        packed.extend(["gpu-tests", "torch-tests"]);
        gather_tests(&folder)?;
        copy(backend::source().join("tests"), "torch-tests")?;
    }
    let mut build = cargo();
    build.args(["build", "--locked", "--release", "--package=rankwise"]);
    build.args(with_gpu.then_some("--features=cuda"));
    let command = lab::executables(&mut build)?.pop().context("cargo built no program")?;
    strip(&command, &folder.join("rankwise"))?;
    // For `many-cores`.
    strip(&env::current_exe()?, &folder.join("xtask"))?;
    mpi::pack(&folder.join("peers"))?;

    TORCH.install()?;
    backend::install("release")?;
    copy(backend::folder("release"), "python")?;
    let torches = [OLDEST_TORCH, TORCH, NEWEST_TORCH].map(Torch::install);
    prebuilt::add(&folder.join("python"), &torches.into_iter().collect::<Result<Vec<_>>>()?)?;

    // The files have much in common, which only the largest dictionary finds.
    let mut tar = Command::new("tar");
    tar.current_dir(&folder).env("XZ_OPT", "-9");
    tar.args(["--create", "--xz", "--owner=0", "--group=0", "--remove-files", "--file", ARCHIVE]);
    run(tar.args(packed))?;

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
            strip(&program, &tests.join(program.file_name().context("a program has no name")?))?;
        }
    }
    Ok(())
}

fn size(path: &Path) -> Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum()
    } else {
        Ok(path.metadata()?.len())
    }
}
