//! The launcher as one of several that a scheduler or another launcher has started.

use std::process::Command;

use crate::support::*;

const SLURM: &str = "SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_PROCID=NODE SLURM_STEP_NUM_TASKS=2 \
                     SLURM_STEP_NODELIST=localhost,other MASTER_PORT=PORT";
const KUBEFLOW: &str = "PET_NNODES=2 PET_NODE_RANK=NODE PET_NPROC_PER_NODE=2 \
                        PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT=PORT";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=NODE OMPI_COMM_WORLD_SIZE=2";

fn under(variables: &str, node: usize, port: u16, arguments: &str) -> Command {
    let variables = variables.replace("=NODE", &format!("={node}"));
    let variables = variables.replace("=PORT", &format!("={port}"));
    let mut command = rankwise(arguments);
    command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
    command
}

#[test]
fn launchers_that_were_started_together_form_one_job() {
    let with_address = format!("{MPIRUN} MASTER_ADDR=127.0.0.1 MASTER_PORT=PORT");
    for variables in [SLURM, KUBEFLOW, &with_address] {
        let (port, bench) = (Port::reserve(), "bench barrier --sizes 8 --json");
        let launch = |node| {
            let mut command = under(variables, node, port.number, "run -n 2 --");
            Running::start(command.arg(RANKWISE).args(bench.split(' ')).env(TOKEN, "secret"))
        };
        let [zero, _] = [0, 1].map(launch).map(|node| node.finish().exits(0));
        zero.prints(r#""ranks":4,"#);
    }
}

#[test]
fn a_launcher_that_cannot_join_the_others_says_why() {
    let crowded = format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2");
    let leftover = format!("{MPIRUN} RANK=0 WORLD_SIZE=1");
    for (variables, complaint) in [
        (SLURM, "according to srun; joining them needs RANKWISE_TOKEN"),
        (KUBEFLOW, "one of 2 nodes; joining them needs RANKWISE_TOKEN"),
        ("PET_NNODES=2 PET_RDZV_ENDPOINT=first:1", "needs --node-rank"),
        ("PET_NNODES=1:4", "must be a fixed number of nodes"),
        (MPIRUN, "needs --master-addr"),
        (&crowded, "not one to a node"),
        ("PMIX_RANK=1", "PMIX_RANK is set, with no size"),
        (&leftover, "WORLD_SIZE is 1"),
        ("RANK=1 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none", "according to torchrun"),
    ] {
        let done = |arguments| finish(&mut under(variables, 1, 1, arguments));
        done("run -n 1 -- true").exits(2).complains(complaint).complains("--nnodes 1");
        done("doctor -n 1").exits(2).complains(complaint).complains("Leave out -n");
        let mut alone = under(variables, 1, 1, "run -n 1 --nnodes 1 --");
        finish(alone.arg(RANKWISE).args("bench barrier --sizes 8 --json".split(' ')))
            .exits(0)
            .prints(r#""ranks":1,"#);
    }
}

#[test]
fn a_launcher_that_was_started_alone_runs_alone() {
    let terminal = format!("{SLURM} SLURM_PTY_PORT=9");
    for variables in [
        "SLURM_JOB_ID=5 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NNODES=2",
        "SLURM_JOB_ID=5 SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=8",
        &terminal,
        "PET_NNODES=1 PET_NPROC_PER_NODE=8 RANK=0 WORLD_SIZE=8 MASTER_ADDR=127.0.0.1",
        "RANK=0 WORLD_SIZE=1",
        "WORLD_SIZE=8",
    ] {
        let mut bench = under(variables, 0, 1, "bench barrier -n 2 --sizes 8 --json");
        finish(&mut bench).exits(0).prints(r#""ranks":2,"#);
    }
    // A script under `srun --pty` runs in every task.
    let script = format!(r#"{terminal} setsid -w "$0" run -n 1 -- true"#);
    let script = script.replace("=NODE", "=0").replace("=PORT", "=1");
    finish(&mut shell(&script)).exits(2).complains("according to srun");
}

#[test]
fn a_launcher_inside_the_only_rank_makes_no_jobs_of_one() {
    for variables in [SLURM, MPIRUN, "PMI_RANK=1 PMI_SIZE=2"] {
        let variables = variables.replace("=NODE", "=1").replace("=PORT", "=1");
        let script = format!(r#"{variables} "$0" bench barrier --sizes 8"#);
        let done = finish(run_script("-n 1", &script).arg(RANKWISE));
        done.exits(1).complains("started 2 processes. Use only one of the two launchers");
    }
}
