//! torchrun, both mpiruns, and no launcher at all.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use super::{expect, expect_exercised};
use crate::lab::Lab;
use crate::lab::job::{all_reports, reports};
use crate::lab::network::{Family, Network, Shape};
use crate::lab::peers::{MPICH, OPEN_MPI, TORCH};

const TORCHRUN_LOCALLY: [&str; 5] =
    ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node=4", "--no-python"];

/// Gives a launcher its program, and checks what the ranks report.
fn exercise(lab: &Lab, launcher: &mut Command, shape: Shape) -> Result<()> {
    expect_exercised(&reports(launcher.arg(lab.probe()).arg("exercise"))?, shape)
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
    exercise(lab, OPEN_MPI.command("mpirun").args(["--oversubscribe", "-n", "4"]), &[4])
}

pub fn open_mpi_hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let mut mpirun = network.command(0, OPEN_MPI.program("mpirun"));
    mpirun.args(["--prtemca", "plm_ssh_agent"]).arg(network.remote_shell());
    mpirun.args(["--oversubscribe", "--bind-to", "none", "-H", "h0:2,h1:2", "-n", "4"]);
    exercise(lab, &mut mpirun, &[2, 2])
}

pub fn mpich(lab: &Lab) -> Result<()> {
    exercise(lab, MPICH.command("mpirun").args(["-n", "4"]), &[4])
}

pub fn mpich_hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let mut mpirun = network.command(0, MPICH.program("mpirun"));
    mpirun.args(["-launcher", "rsh", "-launcher-exec"]).arg(network.remote_shell());
    exercise(lab, mpirun.args(["-hosts", "h0:1,h1:3", "-n", "4"]), &[1, 3])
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
