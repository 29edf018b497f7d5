//! The crates, packed as for crates.io.

use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use super::consumer::{Consumer, Source};
use super::installed::{COMMAND, git_url, main_job, two_ranks};
use super::registry::Registry;
use crate::lab::onnx;
use crate::lab::peers::ONNX;
use crate::shell::run;

const COLLECTIVES: &str = "rankwise-collectives";

/// Returns what there is to say.
pub(super) fn check() -> Result<String> {
    let scratch = tempfile::tempdir()?;
    let registry = Registry::pack(scratch.path())?;

    // First, while nothing has been built.
    let collectives = Consumer::new(&registry, COLLECTIVES, Source::Packages)?;
    let (ours, others) = collectives.count_crates()?;
    let start = Instant::now();
    collectives.build("release")?;
    let seconds = start.elapsed().as_secs_f64();

    let mut install = registry.patched_cargo("install");
    let packaged =
        registry.install("packaged", install.arg("--path").arg(registry.source(COMMAND)))?;
    main_job(Command::new(&packaged))?;
    // The model that one README opens.
    ONNX.install()?;
    run(onnx::python("tests/onnx_classifier.py").current_dir(&registry.folder))?;
    let libraries = registry.names.iter().filter(|name| *name != COMMAND);
    for (name, source) in libraries.flat_map(|it| [(it, Source::Packages), (it, Source::Git)]) {
        let program = Consumer::new(&registry, name, source)?.build("dev")?;
        let mut alone = Command::new(&program);
        run(alone.current_dir(&registry.folder).env("ORT_DYLIB_PATH", onnx::library()))?;
        if name == COLLECTIVES {
            run(two_ranks(Command::new(&packaged)).arg(&program))?;
        }
    }
    let mut install = registry.cargo("install");
    main_job(Command::new(
        registry.install("cloned", install.args(["--git", &git_url(), COMMAND]))?,
    ))?;

    Ok(format!(
        "{} crates work, the command among them, from their packages and from git\n\
         {COLLECTIVES} alone: {ours} crates of ours and {others} others, built for release from \
         cold in {seconds:.0} s",
        registry.names.len()
    ))
}
