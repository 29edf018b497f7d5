//! Our PyTorch backend, installed as a user would install it, but into a folder of its own.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use anyhow::Result;

use super::peers::TORCH;
use crate::shell::{forget_own_package, root, run};

pub fn source() -> PathBuf {
    root().join("collectives/torch")
}

/// Where [`install`] puts it.
pub fn folder(profile: &str) -> PathBuf {
    root().join("target/python").join(profile)
}

/// Builds it with a cargo profile, once in this process. The one wheel serves every Python.
/// It comes without the command, which [`super::build`] makes.
pub fn install(profile: &'static str) -> Result<()> {
    static INSTALLED: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut installed = INSTALLED.lock().expect("nothing panics under it");
    if !installed.contains(&profile) {
        let mut pip = TORCH.pip_install();
        forget_own_package(&mut pip);
        pip.env("MATURIN_PEP517_ARGS", format!("--locked --profile {profile}"));
        pip.arg("--config-settings=command=no");
        run(pip.args(["--no-deps", "--upgrade", "--target"]).arg(folder(profile)).arg(source()))?;
        installed.push(profile);
    }
    Ok(())
}

/// Lets the Python that `command` starts find it.
pub fn offer(mut command: Command, profile: &str) -> Command {
    command.env("PYTHONPATH", folder(profile));
    command
}
