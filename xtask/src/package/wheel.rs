//! The wheel and the sdist.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::environment::Environment;
use super::installed::git_url;
use super::manylinux;
use super::prebuilt::{self, Torch};
use crate::lab::peers::{MANYLINUX, MIDDLE_TORCHES, NEWEST_TORCH, OLDEST_TORCH, ONNX, TORCH};
use crate::lab::{backend, onnx};
use crate::shell::{root, run};

/// Returns what there is to say. Only what has passed is left in `target/dist`.
pub(super) fn check() -> Result<String> {
    let dist = root().join("target/dist");
    if dist.exists() {
        fs::remove_dir_all(&dist)?;
    }
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    manylinux::install()?;
    let peers = [OLDEST_TORCH].into_iter().chain(MIDDLE_TORCHES).chain([NEWEST_TORCH]);
    let torches = peers.map(Torch::install).collect::<Result<Vec<_>>>()?;

    let unpacked = manylinux::unpacked_wheel(folder)?;
    prebuilt::add(&unpacked, &torches)?;
    let wheel = manylinux::pack(&unpacked, folder)?;
    let mut build = manylinux::python("build");
    run(build.args(["--sdist", "--outdir"]).arg(folder.join("sdist")).arg(backend::source()))?;
    let sdist = manylinux::only_entry(&folder.join("sdist"))?;
    run(manylinux::python("twine").args(["check", "--strict"]).args([&wheel, &sdist]))?;

    without_torch(&wheel, folder)?;
    // The last is conda-forge's build, where the libraries were compiled against PyPI's.
    for torch in torches.iter().chain([&Torch::install(TORCH)?]) {
        let environment = Environment::with_torch(torch, folder.join(torch.peer.name))?;
        environment.install_wheel(&wheel)?;
        environment.check_ddp(torch)?;
    }
    let url = format!("git+{}#subdirectory=collectives/torch", git_url());
    from_source(url.as_ref(), "from-git", folder)?;
    from_source(sdist.as_ref(), "from-sdist", folder)?;

    fs::create_dir_all(&dist)?;
    let mut said = String::new();
    for file in [wheel, sdist] {
        let kept = dist.join(file.file_name().context("a package has no name")?);
        let mebibytes = fs::copy(&file, &kept)? as f64 / f64::from(1 << 20);
        said += &format!("{} has {mebibytes:.1} MiB\n", kept.display());
    }
    let releases = Vec::from_iter(torches.iter().map(|torch| torch.release.as_str())).join(", ");
    Ok(format!("{said}The wheel works with no compiler on PyTorch {releases}"))
}

fn without_torch(wheel: &Path, folder: &Path) -> Result<()> {
    let environment = Environment::new(MANYLINUX, folder.join("without-torch"))?;
    environment.check_target(wheel)?;
    environment.install_wheel(wheel)?;
    environment.check_command()?;
    environment.check_benchmark()?;
    run(environment.pip_install().arg(format!("{}[numpy,onnx]", wheel.display())))?;
    environment.check_numpy()?;
    ONNX.install()?;
    run(onnx::python("tests/onnx_classifier.py").current_dir(folder))?;
    environment.check_infer(&folder.join("classifier.onnx"))
}

fn from_source(requirement: &OsStr, name: &str, folder: &Path) -> Result<()> {
    let environment = Environment::new(MANYLINUX, folder.join(name))?;
    let mut pip = environment.pip_install();
    pip.env("CARGO_TARGET_DIR", folder.join("target"));
    // The wheel has shown the optimised code, and optimising it twice more would take minutes.
    pip.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0").env("CARGO_PROFILE_RELEASE_LTO", "off");
    run(pip.arg(requirement).arg("numpy"))?;
    environment.check_command()?;
    environment.check_numpy()
}
