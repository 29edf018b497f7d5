//! torchrun, both mpiruns, prterun, and no launcher at all.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::expect::{expect, expect_exercised};
use crate::lab::Lab;
use crate::lab::job::{Job, all_reports, reports};
use crate::lab::network::{Family, Network, Shape};
use crate::lab::peers::{MPICH, OPEN_MPI, TORCH};

const TORCHRUN_LOCALLY: [&str; 5] =
    ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node=4", "--no-python"];

/// Gives a launcher its program, and checks what the ranks report.
fn exercise(lab: &Lab, launcher: &mut Command, shape: Shape) -> Result<()> {
    expect_exercised(&reports(launcher.arg(lab.probe()).arg("exercise"))?, shape)
}

/// Gives a launcher a script that runs two programs in turn.
fn exercise_twice(lab: &Lab, launcher: &mut Command, shape: Shape) -> Result<()> {
    let script = r#"set -e; "$0" exercise >&2; "$0" exercise"#;
    expect_exercised(&reports(launcher.args(["sh", "-c", script]).arg(lab.probe()))?, shape)
}

/// Checks that `RANK=0 WORLD_SIZE=1` does not turn a launcher's job into jobs of one.
fn refuses_leftovers(lab: &Lab, launcher: &mut Command) -> Result<()> {
    launcher.envs([("RANK", "0"), ("WORLD_SIZE", "1")]).arg(lab.probe()).arg("exercise");
    let output = launcher.output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(!output.status.success() && said.contains("WORLD_SIZE is 1, but"), "it said: {said}");
    Ok(())
}

fn prterun(mut command: Command) -> Command {
    command.envs([("PRTE_ALLOW_RUN_AS_ROOT", "1"), ("PRTE_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command.args(["--map-by", ":OVERSUBSCRIBE", "--bind-to", "none"]);
    command
}

pub fn torchrun(lab: &Lab) -> Result<()> {
    exercise(lab, TORCH.command("torchrun").args(TORCHRUN_LOCALLY), &[4])
}

/// Two attempts fail and leave their keys in the agent's store.
pub fn torchrun_restarts(lab: &Lab) -> Result<()> {
    let mut torchrun = TORCH.command("torchrun");
    torchrun.arg("--max-restarts=2").args(TORCHRUN_LOCALLY).arg(lab.probe()).arg("restarts");
    let found = reports(&mut torchrun)?;
    let (first, rest) = found.split_first().context("no rank reported")?;
    expect(first, &json!({"dying_after_set_up": 1}))?;
    expect_exercised(rest, &[4])
}

pub fn torchrun_hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let agents = (0..2).map(|host| {
        let mut agent = network.command(host, TORCH.program("torchrun"));
        agent.args(["--nnodes=2", "--nproc-per-node=2", "--master-addr=h0", "--no-python"]);
        agent.arg(format!("--node-rank={host}")).arg(lab.probe()).arg("exercise");
        agent
    });
    expect_exercised(&all_reports(agents)?, &[2, 2])
}

pub fn open_mpi(lab: &Lab) -> Result<()> {
    let mpirun = || {
        let mut mpirun = OPEN_MPI.command("mpirun");
        mpirun.args(["--oversubscribe", "-n", "4"]);
        mpirun
    };
    exercise(lab, &mut mpirun(), &[4])?;
    refuses_leftovers(lab, &mut mpirun())?;
    exercise(lab, prterun(OPEN_MPI.command("prterun")).args(["-n", "3"]), &[3])
}

pub fn open_mpi_hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let spread = |mut launcher: Command| {
        launcher.args(["--prtemca", "plm_ssh_agent"]).arg(network.remote_shell());
        launcher.args(["-H", "h0:2,h1:2", "-n", "4"]);
        launcher
    };
    let mpirun = || {
        let mut mpirun = network.command(0, OPEN_MPI.program("mpirun"));
        mpirun.args(["--oversubscribe", "--bind-to", "none"]);
        spread(mpirun)
    };
    exercise_twice(lab, &mut mpirun(), &[2, 2])?;
    exercise_twice(lab, mpirun().args(["-x", "MASTER_ADDR=h0"]), &[2, 2])?;
    exercise(lab, &mut spread(prterun(network.command(0, OPEN_MPI.program("prterun")))), &[2, 2])?;

    // Another job has the same port and name, so only the secret from PMIx keeps them apart.
    let mut others = network.ranks(&[4], "h0", lab.probe(), &["exercise"]);
    others.iter_mut().for_each(|rank| _ = rank.env("RANKWISE_JOB", "same"));
    let first = Job::start(&mut others.remove(0))?;
    exercise(lab, mpirun().args(["-x", "MASTER_ADDR=h0", "-x", "RANKWISE_JOB=same"]), &[2, 2])?;
    expect_exercised(&[all_reports(others)?, first.finish()?].concat(), &[4])
}

pub fn mpich(lab: &Lab) -> Result<()> {
    exercise(lab, MPICH.command("mpirun").args(["-n", "4"]), &[4])?;
    refuses_leftovers(lab, MPICH.command("mpirun").args(["-n", "2"]))
}

pub fn mpich_hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let mpirun = || {
        let mut mpirun = network.command(0, MPICH.program("mpirun"));
        mpirun.args(["-launcher", "rsh", "-launcher-exec"]).arg(network.remote_shell());
        mpirun.args(["-hosts", "h0:1,h1:3", "-n", "4"]);
        mpirun
    };
    exercise(lab, &mut mpirun(), &[1, 3])?;
    exercise_twice(lab, mpirun().args(["-genv", "MASTER_ADDR", "h0"]), &[1, 3])
}

/// Two jobs in turn use one file. Rank 0 starts last.
pub fn file_store(lab: &Lab) -> Result<()> {
    for shape in [&[4], &[3]] {
        let ranks = (0..shape[0]).rev().map(|rank| {
            let mut command = Command::new(lab.probe());
            command.arg("exercise").env("RANKWISE_STORE_FILE", lab.scratch.join("a store"));
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", shape[0].to_string());
            command
        });
        expect_exercised(&all_reports(ranks)?, shape)?;
    }
    Ok(())
}
