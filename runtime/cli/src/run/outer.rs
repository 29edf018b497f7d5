//! What a scheduler or another launcher that started this one says about the job.

use std::collections::BTreeMap;

use rankwise_settings::group::JOB;
use rankwise_transport::launch::{Launch, LaunchError, Launcher, StoreLocation};
use rankwise_transport::net::HostPort;
use rustix::process::getpid;

use crate::sys::Process;

/// PyTorch's default.
pub const SHARED_PORT: u16 = 29500;
const IDS: [&str; 5] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "PET_RDZV_ID"];

/// This launcher is one of several that were started together.
#[derive(Debug)]
pub struct Outer {
    /// Who started them, and how many, as the start of a sentence.
    pub account: String,
    pub nodes: usize,
    pub node: Option<usize>,
    pub master: Option<HostPort>,
    /// False if they seem to be ranks rather than nodes, as several share a host or a store.
    pub are_nodes: bool,
}

fn text(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

fn parsed<T>(
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, String> {
    let refusal = |value| format!("{name} is {value:?}, but must be {expected}");
    text(name).map(|value| parse(&value).ok_or_else(|| refusal(value))).transpose()
}

pub fn find() -> Result<Option<Outer>, String> {
    // Under torchrun, `PET_*` has been acted on already.
    let pods = if text("TORCHELASTIC_RUN_ID").is_none() { pod_count()? } else { None };
    if let Some(nodes @ 2..) = pods {
        return kubeflow(nodes).map(Some);
    }
    let launch = match Launch::detect_from(|name| text(name).filter(|_| !name.starts_with("PET_")))
    {
        // Kubeflow's `WORLD_SIZE` counts the ranks that its one pod is to start.
        Ok(Some(Launch { launcher: Launcher::Variables, rank: 0, .. })) if pods.is_some() => {
            return Ok(None);
        }
        Ok(Some(Launch { launcher: Launcher::Slurm, .. })) if is_typed_into_srun() => {
            return Ok(None);
        }
        Ok(Some(launch)) if launch.size > 1 => launch,
        // Scripts export one of these for their own use, and the ranks get both anew.
        Ok(_) | Err(LaunchError::MissingVariable { present: "RANK" | "WORLD_SIZE", .. }) => {
            return Ok(None);
        }
        Err(LaunchError::NoSize(_)) => return Err("PMIX_RANK is set, with no size".into()),
        Err(error) => return Err(error.to_string()),
    };
    let Launch { launcher, size, .. } = launch;
    let is_a_worker = matches!(launcher, Launcher::Torchrun | Launcher::RankwiseRun);
    Ok(Some(Outer {
        account: format!("this is one of {size} processes, according to {launcher}"),
        nodes: size,
        node: Some(launch.rank),
        are_nodes: !is_a_worker && launch.local_size.is_none_or(|here| here == 1),
        master: match launch.store {
            StoreLocation::RankZero(address) if !is_a_worker => Some(address),
            _ => None,
        },
    }))
}

/// What is typed into `srun --pty bash` runs in one of the step's tasks only. Unlike a script, an
/// interactive shell gives each command a process group of its own.
fn is_typed_into_srun() -> bool {
    text("SLURM_PTY_PORT").is_some()
        && Process::find(getpid()).is_some_and(|me| me.session != me.group)
}

fn pod_count() -> Result<Option<usize>, String> {
    let fixed = |value: &str| {
        let (least, most) = value.split_once(':').unwrap_or((value, value));
        super::roster::count(least).ok().filter(|_| least == most)
    };
    parsed("PET_NNODES", "a fixed number of nodes", fixed)
}

/// torchrun takes `PET_*` as the defaults of its options, which is how Kubeflow passes them.
fn kubeflow(nodes: usize) -> Result<Outer, String> {
    let port = parsed("PET_MASTER_PORT", "a port", |port| port.parse().ok())?;
    let host = |host: &str| HostPort::new(host, port.unwrap_or(SHARED_PORT)).ok();
    let endpoint = parsed("PET_RDZV_ENDPOINT", "HOST:PORT", |it| it.parse().ok().or(host(it)))?;
    Ok(Outer {
        account: format!("PET_NNODES says that this is one of {nodes} nodes"),
        nodes,
        node: parsed("PET_NODE_RANK", "a whole number", |node| node.parse().ok())?,
        master: endpoint.or(parsed("PET_MASTER_ADDR", "a host with no port", host)?),
        are_nodes: true,
    })
}

/// The variables that name this job. `is_placed` says that an [`Outer`] gave this node its place.
pub fn marks(is_placed: bool) -> BTreeMap<String, String> {
    if let Some(name) = JOB.read().text() {
        return [(JOB.name().to_owned(), name)].into();
    }
    // The parts of a heterogeneous Slurm job have an id each.
    if text("SLURM_HET_SIZE").is_some() {
        return BTreeMap::new();
    }
    let names = IDS.into_iter().chain(is_placed.then_some("SLURM_STEP_ID"));
    names.filter_map(|name| Some((name.to_owned(), text(name)?))).collect()
}

/// A variable by which two launchers belong to different jobs, and its two values. One that was
/// started through ssh lacks a scheduler's ids, so of those only two values count.
pub fn contrast(
    ours: &BTreeMap<String, String>,
    theirs: &BTreeMap<String, String>,
) -> Option<(String, String, String)> {
    let shown = |value: Option<&String>| value.map_or("unset".into(), |it| format!("{it:?}"));
    ours.keys().chain(theirs.keys()).find_map(|name| {
        let (ours, theirs) = (ours.get(name), theirs.get(name));
        let counts = name == JOB.name() || ours.and(theirs).is_some();
        (counts && ours != theirs).then(|| (name.clone(), shown(ours), shown(theirs)))
    })
}
