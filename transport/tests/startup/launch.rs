//! Reading launchers' variables.

use proptest::prelude::*;
use rankwise_transport::launch::{Launch, LaunchError, Launcher, Messenger, StoreLocation};

use crate::support::*;

const TORCHRUN: &str = "RANK=5;WORLD_SIZE=8;LOCAL_RANK=1;LOCAL_WORLD_SIZE=4;MASTER_ADDR=head;\
    MASTER_PORT=4000;TORCHELASTIC_RUN_ID=none;TORCHELASTIC_USE_AGENT_STORE=True;";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1;OMPI_COMM_WORLD_SIZE=2;OMPI_COMM_WORLD_LOCAL_RANK=1;\
    OMPI_COMM_WORLD_LOCAL_SIZE=2;PMIX_NAMESPACE=prterun-a/b@1;PMIX_SERVER_TMPDIR=/tmp/ompi.1;";
const MPICH: &str = "PMI_RANK=2;PMI_SIZE=3;PMI_FD=6;MPI_LOCALRANKID=0;MPI_LOCALNRANKS=1;";
const BATCH: &str = "SLURM_JOB_ID=77;SLURM_PROCID=0;SLURM_NTASKS=64;SLURM_NODEID=0;";
const STEP: &str = "SLURM_JOB_ID=77;SLURM_STEP_ID=0;SLURM_PROCID=6;SLURM_NTASKS=64;\
    SLURM_STEP_NUM_TASKS=7;SLURM_LOCALID=0;SLURM_NODEID=3;SLURM_STEP_TASKS_PER_NODE=2(x3),1;\
    SLURM_STEP_NODELIST=n[01,07-09];";

/// Later settings replace earlier ones.
fn try_detect(settings: &[&str]) -> Result<Option<Launch>, LaunchError> {
    let settings = settings.concat();
    Launch::detect_from(|name| {
        settings
            .rsplit(';')
            .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
    })
}

fn detect(settings: &[&str]) -> Launch {
    try_detect(settings).unwrap().unwrap()
}

fn store(settings: &[&str]) -> String {
    detect(settings).store.to_string()
}

#[test]
fn each_launcher_gives_its_numbers_and_the_innermost_wins() {
    let numbers = |settings: &[&str]| {
        let launch = detect(settings);
        (launch.launcher, launch.rank, launch.size, launch.local_rank, launch.local_size)
    };
    assert_eq!(numbers(&[STEP, OPEN_MPI, TORCHRUN]), (Launcher::Torchrun, 5, 8, Some(1), Some(4)));
    assert_eq!(numbers(&[STEP, OPEN_MPI]), (Launcher::OpenMpi, 1, 2, Some(1), Some(2)));
    assert_eq!(numbers(&[STEP, MPICH]), (Launcher::Mpich, 2, 3, Some(0), Some(1)));
    assert_eq!(
        numbers(&[STEP, "PMI_RANK=6;PMI_SIZE=7"]),
        (Launcher::Slurm, 6, 7, Some(0), Some(1))
    );
    assert_eq!(numbers(&[STEP, "WORLD_SIZE=7"]).0, Launcher::Slurm);
    assert_eq!(numbers(&["RANK= 1\r;WORLD_SIZE=2"]), (Launcher::Variables, 1, 2, None, None));
    assert_eq!(numbers(&[TORCHRUN, "TORCHELASTIC_RUN_ID=rankwise-1"]).0, Launcher::RankwiseRun);
}

#[test]
fn a_plain_process_and_a_batch_script_have_no_launcher() {
    let shell = "SLURM_STEP_ID=4294967290";
    for settings in [&[""][..], &["RANK=;WORLD_SIZE=1"], &[BATCH], &[BATCH, shell]] {
        assert_eq!(try_detect(settings).unwrap(), None);
    }
}

#[test]
fn one_of_several_processes_joins_or_fails_but_never_runs_alone() {
    const KUBEFLOW: &str = "PET_NNODES=2;PET_NODE_RANK=1;PET_NPROC_PER_NODE=1;\
        PET_MASTER_ADDR=head;PET_MASTER_PORT=9;";
    const LEFTOVER: &str = "RANK=0;WORLD_SIZE=1;";
    let launch = detect(&[KUBEFLOW]);
    assert_eq!((launch.launcher, launch.rank, launch.size), (Launcher::Kubeflow, 1, 2));
    assert_eq!(store(&[KUBEFLOW]), "served by rank 0 at head:9");
    for (settings, cause) in [
        ([KUBEFLOW, "PET_NPROC_PER_NODE=auto"], "PET_NPROC_PER_NODE is \"auto\""),
        ([KUBEFLOW, "PET_NNODES=1;PET_NPROC_PER_NODE=4"], "torchrun"),
        ([KUBEFLOW, "PET_NNODES=1:4"], "PET_NNODES"),
        ([KUBEFLOW, "PET_NODE_RANK="], "torchrun"),
        ([LEFTOVER, OPEN_MPI], "Open MPI started 2 processes"),
        ([LEFTOVER, MPICH], "MPICH started 3 processes"),
        ([LEFTOVER, STEP], "srun started 7 processes"),
        ([LEFTOVER, KUBEFLOW], "Kubeflow started 2 processes"),
        ([LEFTOVER, "PET_NNODES=2:4;PET_NPROC_PER_NODE=auto"], "Kubeflow started 2 processes"),
        ([MPICH, "PMI_SIZE="], "PMI_RANK is set, but PMI_SIZE is not"),
        ([MPICH, "PMI_RANK="], "PMI_SIZE is set, but PMI_RANK is not"),
        ([OPEN_MPI, "OMPI_COMM_WORLD_SIZE="], "OMPI_COMM_WORLD_SIZE is not"),
        ([STEP, "SLURM_NTASKS=;SLURM_STEP_NUM_TASKS="], "SLURM_PROCID is set"),
        ([STEP, "PRTE_LAUNCHED=1;PMIX_RANK=1"], "PMIX_RANK is set"),
    ] {
        assert_mentions(try_detect(&settings).unwrap_err(), &[cause]);
    }
    // These are jobs of one by their innermost launcher's word.
    assert_eq!(detect(&[STEP, OPEN_MPI, LEFTOVER, "TORCHELASTIC_RUN_ID=a"]).size, 1);
    assert_eq!(detect(&[STEP, OPEN_MPI, LEFTOVER, "OMPI_COMM_WORLD_SIZE=1"]).size, 1);
    assert_eq!(detect(&[BATCH, LEFTOVER]).size, 1);
    assert_eq!(try_detect(&[KUBEFLOW, "PET_NNODES=1;PET_NPROC_PER_NODE=auto"]).unwrap(), None);
    assert_eq!(detect(&[STEP, "PMIX_RANK=6"]).launcher, Launcher::Slurm);
}

#[test]
fn each_launcher_leads_to_a_store() {
    assert_eq!(store(&[TORCHRUN]), "served by the launcher at head:4000");
    let own = "TORCHELASTIC_USE_AGENT_STORE=False;MASTER_ADDR=[::1];MASTER_PORT=";
    assert_eq!(store(&[TORCHRUN, own]), "served by rank 0 at [::1]:29500");
    assert_mentions(store(&[TORCHRUN, "MASTER_ADDR="]), &["unknown", "MASTER_ADDR"]);
    assert_eq!(store(&[OPEN_MPI]), "the file /tmp/ompi.1/rankwise-prterun-a_b@1.store");
    let two_hosts = detect(&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=1"]);
    assert_eq!(two_hosts.store, StoreLocation::Announced(Messenger::Pmix));
    assert_eq!(detect(&[MPICH]).store, StoreLocation::Announced(Messenger::Pmi(6)));
    for launcher in [OPEN_MPI, MPICH, STEP] {
        assert_eq!(store(&[launcher, "MASTER_ADDR=h;MASTER_PORT=9"]), "served by rank 0 at h:9");
    }
}

#[test]
fn srun_meets_on_its_first_host_at_a_port_of_the_step() {
    for (list, first) in
        [("n[01,07-09]", "n01"), ("h2,n[1-3]", "h2"), ("r[2-3]n[007-010].ib,h", "r2n007.ib")]
    {
        let found = store(&[STEP, "MASTER_PORT=9;SLURM_STEP_NODELIST=", list]);
        assert_eq!(found, format!("served by rank 0 at {first}:9"));
    }
    assert_ne!(store(&[STEP]), store(&[STEP, "SLURM_STEP_ID=1"]));
    assert_ne!(store(&[STEP]), store(&[STEP, "SLURM_JOB_ID=78"]));
    assert_mentions(store(&[STEP, "SLURM_NODEID=0;SLURM_STEP_TASKS_PER_NODE=7"]), &["127.0.0.1:6"]);
}

#[test]
fn a_bad_variable_is_named_with_its_value() {
    for (launcher, bad) in [
        (TORCHRUN, "RANK=-1"),
        (TORCHRUN, "WORLD_SIZE=four"),
        (TORCHRUN, "MASTER_PORT=70000"),
        (TORCHRUN, "MASTER_PORT=0"),
        (TORCHRUN, "MASTER_ADDR=head:4000"),
        (STEP, "SLURM_STEP_NODELIST=n[01"),
    ] {
        let parts: Vec<&str> = bad.split('=').collect();
        assert_mentions(try_detect(&[launcher, bad]).unwrap_err(), &parts);
    }
    assert_eq!(
        try_detect(&["RANK=1"]).unwrap_err().to_string(),
        "RANK is set, but WORLD_SIZE is not"
    );
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_slurm_lists_give_a_host_or_name_the_variable(
        hosts in r"[né0-9\[\],\-]{1,10}",
        counts in r"[0-3(x),]{0,8}",
        job in any::<u64>(),
    ) {
        let own = format!(
            "SLURM_JOB_ID={job};SLURM_STEP_NODELIST={hosts};SLURM_STEP_TASKS_PER_NODE={counts}"
        );
        match try_detect(&[STEP, &own]).map(|launch| launch.unwrap().store) {
            Ok(StoreLocation::RankZero(address)) => {
                prop_assert!(address.port() >= 61000 && !address.host().contains([',', '[']));
            }
            other => assert_mentions(other.unwrap_err(), &["SLURM_STEP_NODELIST"]),
        }
    }
}
