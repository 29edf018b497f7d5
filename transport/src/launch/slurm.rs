//! Reads the variables of a Slurm job step.

use super::variables::Variables;
use super::{Launch, LaunchError, Launcher, StoreLocation};
use crate::net::HostPort;

/// Step numbers from here on stand for the batch script, the interactive shell and the like.
const FIRST_SPECIAL_STEP: u64 = 0xFFFF_FFF0;
/// The store's port is one of those above Linux's range for outgoing connections.
const FIRST_PORT: u16 = 61000;
const PORT_COUNT: u64 = 4523;

/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but is one process.
pub(super) fn in_step(variables: &Variables) -> bool {
    let step = variables.text("SLURM_STEP_ID").and_then(|step| step.parse::<u64>().ok());
    step.is_some_and(|step| step < FIRST_SPECIAL_STEP)
}

pub(super) fn is_heterogeneous(variables: &Variables) -> bool {
    variables.text("SLURM_HET_SIZE").is_some()
}

pub(super) fn detect(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    if !in_step(variables) {
        return Ok(None);
    }
    let has_step_size = variables.text("SLURM_STEP_NUM_TASKS").is_some();
    let size = if has_step_size { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
    let names = ["SLURM_PROCID", size, "SLURM_LOCALID"];
    let Some(mut launch) = variables.launch(Launcher::Slurm, names, None)? else {
        return variables.refuse_lone("SLURM_PROCID", "SLURM_STEP_NUM_TASKS").map(|()| None);
    };
    if let Some(node) = variables.number("SLURM_NODEID")? {
        let counts = variables.text("SLURM_STEP_TASKS_PER_NODE");
        launch.local_size = counts.and_then(|counts| tasks_on_node(&counts, node));
    }

    let job = variables.number("SLURM_JOB_ID")?.unwrap_or_default() as u64;
    let step = variables.number("SLURM_STEP_ID")?.unwrap_or_default() as u64;
    launch.job = Some(format!("slurm-{job}.{step}"));
    // Neighbouring jobs, and the steps of one job, get different ports.
    let own_port = FIRST_PORT + ((job % PORT_COUNT * 67 + step) % PORT_COUNT) as u16;
    let port = variables.port("MASTER_PORT")?.unwrap_or(own_port);
    let address = match variables.master(port)? {
        Some(address) => Some(address),
        None if launch.is_on_one_host() => HostPort::new("127.0.0.1", port).ok(),
        None => variables.parsed("SLURM_STEP_NODELIST", "a list like n[01,07-09],h2", |list| {
            HostPort::new(&first_host(list)?, port).ok()
        })?,
    };
    if let Some(address) = address {
        launch.store = StoreLocation::RankZero(address);
    }
    Ok(Some(launch))
}

/// The first host of a list such as `rack[2-3]n[01,07-09],h2`.
fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += plain;
        let Some(rest) = rest.strip_prefix('[') else { return Some(host) };
        let ranges;
        (ranges, list) = rest.split_once(']')?;
        host += ranges.split([',', '-']).next().filter(|first| !first.is_empty())?;
    }
}

/// One node's count in a list such as `2(x3),1`.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for run in counts.split(',') {
        let (count, nodes) = match run.split_once("(x") {
            Some((count, nodes)) => (count, nodes.strip_suffix(')')?.parse().ok()?),
            None => (run, 1),
        };
        match node.checked_sub(nodes) {
            Some(later) => node = later,
            None => return count.parse().ok(),
        }
    }
    None
}
