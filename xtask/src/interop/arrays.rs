//! Python's `rankwise.ProcessGroup`: our tests without PyTorch, and its example under each launcher.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use super::expect::expect;
use super::torch::{PROFILE, pytest};
use crate::lab::Need::{self, Backend, Peer};
use crate::lab::job::last_report;
use crate::lab::peers::{MPICH, NEWEST_PYTHON, NUMPY, OPEN_MPI, TORCH};
use crate::lab::{Lab, backend};
use crate::shell::run;

pub const TESTS: &[Need] = &[Peer(TORCH), Backend(PROFILE), Peer(NUMPY), Peer(NEWEST_PYTHON)];
pub const LAUNCHERS: &[Need] =
    &[Peer(TORCH), Backend(PROFILE), Peer(NUMPY), Peer(OPEN_MPI), Peer(MPICH)];

pub fn tests(_: &Lab) -> Result<()> {
    run(pytest(NUMPY).arg("tests/arrays"))?;
    run(pytest(NEWEST_PYTHON).arg("tests/arrays/test_sites.py"))?;
    run(pytest(TORCH).arg("tests/arrays/torch_tensors.py"))
}

/// Three ranks reach the weights that one does, and so do the two that outlive rank 0.
pub fn launchers(lab: &Lab) -> Result<()> {
    let train = |launcher: Command, args: &[&str], options: &[&str]| {
        let mut launcher = backend::offer(launcher, PROFILE);
        launcher.env("OPENBLAS_NUM_THREADS", "1").args(args).arg(NUMPY.program("python"));
        last_report(launcher.arg(backend::source().join("examples/recover.py")).args(options))
    };
    let mut expected = train(Command::new("env"), &[], &[])?;
    ensure!(expected["accuracy"].as_f64() > Some(0.98), "one rank has learned only {expected}");

    expected["ranks"] = json!([0, 1, 2]);
    let locally = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "--no-python"];
    for (launcher, args) in [
        (TORCH.command("torchrun"), &locally[..]),
        (OPEN_MPI.command("mpirun"), &["--oversubscribe", "-n", "3"]),
        (MPICH.command("mpirun"), &["-n", "3"]),
    ] {
        expect(&train(launcher, args, &[])?, &expected)?;
    }

    expected["ranks"] = json!([1, 2]);
    // The launcher ends with the status of the rank that was killed.
    let mut killed = Command::new("sh");
    killed.args(["-c", r#""$@"; test $? = 137"#, "sh"]).arg(lab.rankwise());
    let args = ["run", "-n", "3", "--keep-going", "--"];
    expect(&train(killed, &args, &["--crash=0"])?, &expected)
}
