//! A Slurm cluster of one node.

use std::fs;

use anyhow::Result;

use super::expect::expect_exercised;
use crate::lab::Lab;
use crate::lab::job::{Job, reports};
use crate::lab::network::{Family, Network};

/// Nothing outside the sandbox reaches the daemons, so they need no authentication.
const CONFIGURATION: &str = "\
ClusterName=test
SlurmctldHost=h0
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName=h0 CPUs=4
PartitionName=all Nodes=h0 Default=YES State=UP
";

pub fn one_node(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 1, Family::V4)?;
    let mut configuration = CONFIGURATION.to_owned();
    for key in ["StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile"] {
        configuration += &format!("{key}=\"{}\"\n", lab.scratch.join(key).display());
    }
    let file = lab.scratch.join("slurm.conf");
    fs::write(&file, configuration)?;
    let slurm = |program: &str| {
        let mut command = network.command(0, program);
        command.env("SLURM_CONF", &file).env("PROBE", lab.probe());
        command
    };
    let _controller = Job::start(slurm("slurmctld").arg("-D"))?;
    let _node = Job::start(slurm("slurmd").arg("-D"))?;

    for mpi in ["--mpi=none", "--mpi=pmi2"] {
        let found = reports(slurm("srun").args([mpi, "-n3"]).arg(lab.probe()).arg("exercise"))?;
        expect_exercised(&found, &[3])?;
    }

    let log = lab.scratch.join("batch.log");
    let script = r#"set -e; "$PROBE" exercise; srun "$PROBE" exercise; srun -n2 "$PROBE" exercise"#;
    let batch = reports(slurm("sbatch").args(["--wait", "-n4", "--wrap", script, "-o"]).arg(&log));
    let found = reports(std::process::Command::new("cat").arg(log))?;
    batch?;
    anyhow::ensure!(found.len() == 7, "the batch job's steps had {} ranks, not 7", found.len());
    expect_exercised(&found[..1], &[1])?;
    expect_exercised(&found[1..5], &[4])?;
    expect_exercised(&found[5..], &[2])
}
