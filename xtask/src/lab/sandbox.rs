//! Runs a task of this program in namespaces of its own.
//!
//! Inside there is no route out and no other job's port. The kernel ends every process and removes
//! every link and mount when the task ends, or this program does, however that happens.

use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, bail};

use super::{Lab, job};
use crate::shell::has_tool;

const LOG_LINES_SHOWN: usize = 60;

/// The shell stays as process 1, to reap orphans.
const INIT: &str = r#"ip link set lo up && mount -t tmpfs none /dev/shm && "$@"; exit $?"#;

/// Variables by which a surrounding job, or the user's settings, would change what is run.
/// These are prefixes, so the first covers `RANKWISE_*`.
const FOREIGN: [&str; 9] = [
    "RANK",
    "WORLD_SIZE",
    "LOCAL_",
    "MASTER_",
    "TORCHELASTIC_",
    "OMPI_COMM_",
    "PMI",
    "SLURM_",
    "GLOO_",
];

/// Why this machine allows no sandbox, if it does not.
pub fn obstacle() -> Option<&'static str> {
    static FOUND: OnceLock<Option<&str>> = OnceLock::new();
    *FOUND.get_or_init(|| {
        if !["ip", "unshare", "nsenter", "setpriv"].into_iter().all(has_tool) {
            return Some("network namespaces need iproute2 and util-linux on PATH");
        }
        let works = enter().arg("true").stderr(Stdio::null()).status();
        (!works.is_ok_and(|status| status.success()))
            .then_some("network namespaces need root, or unprivileged user namespaces")
    })
}

fn enter() -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare", "--kill-child", "--mount-proc"]);
    command.args(["--net", "--pid", "--uts", "--ipc"]);
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["sh", "-c", INIT, "sh"]);
    command
}

/// `cargo xtask TASK NAME` with `lab`'s arguments, in a sandbox if this machine allows one.
pub fn command(task: &str, name: &str, lab: &Lab) -> Result<Command> {
    let mut command = if obstacle().is_none() { enter() } else { Command::new("env") };
    command.arg(env::current_exe()?).args([task, name]);
    command.arg("--programs").arg(lab.programs()).arg("--scratch").arg(&lab.scratch);
    for (name, _) in env::vars_os() {
        if FOREIGN.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("TMPDIR", &lab.scratch).stdin(Stdio::null());
    // A backtrace with each error would crowd the cause out of the lines shown.
    command.env("RUST_LIB_BACKTRACE", "0");
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    Ok(command)
}

/// Runs a [`command`]. Unless `verbose`, its output is held back, and the end shown if it fails.
pub fn supervise(command: &mut Command, limit: Duration, verbose: bool) -> Result<()> {
    let log = tempfile::NamedTempFile::new()?;
    if !verbose {
        let file = fs::File::options().append(true).open(&log)?;
        command.stdout(file.try_clone()?).stderr(file);
    }
    let status = job::wait(&mut command.spawn()?, limit);
    if !status.as_ref().is_ok_and(|status| status.success()) {
        let log = String::from_utf8_lossy(&fs::read(log)?).into_owned();
        let hidden = log.lines().count().saturating_sub(LOG_LINES_SHOWN);
        log.lines().skip(hidden).for_each(|line| println!("    {line}"));
        bail!("{}", status?);
    }
    Ok(())
}
