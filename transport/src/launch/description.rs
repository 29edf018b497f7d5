//! What a launcher says of a process.

use std::fmt;
use std::path::PathBuf;

use super::messenger::Messenger;
use crate::net::HostPort;

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// PyTorch's `torchrun`.
    Torchrun,
    /// `rankwise run`.
    RankwiseRun,
    /// Anything else that sets `RANK` and `WORLD_SIZE`: a script, or a Kubernetes operator.
    Variables,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's `mpirun`, or another launcher that speaks PMI-1.
    Mpich,
    /// Slurm's `srun`.
    Slurm,
    /// `prterun`, or another launcher that describes the job through PMIx alone.
    Pmix,
    /// Kubeflow, whose `PET_*` variables ask for one process on each node.
    Kubeflow,
}

impl fmt::Display for Launcher {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Torchrun => "torchrun",
            Self::RankwiseRun => "rankwise run",
            Self::Variables => "RANK and WORLD_SIZE",
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH",
            Self::Slurm => "srun",
            Self::Pmix => "a PMIx launcher",
            Self::Kubeflow => "Kubeflow",
        })
    }
}

/// How the ranks find their store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreLocation {
    /// The launcher serves it at this address.
    Launcher(HostPort),
    /// Rank 0 serves it at this address.
    RankZero(HostPort),
    /// Rank 0 serves it on a free port, and the launcher tells the others where.
    Announced(Messenger),
    /// It is this file, in a folder that the launcher made for the job.
    File(PathBuf),
    /// The variables do not say, so a job of several ranks needs a store file.
    Unknown {
        /// What to set.
        advice: &'static str,
    },
}

impl fmt::Display for StoreLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Launcher(address) => write!(formatter, "served by the launcher at {address}"),
            Self::RankZero(address) => write!(formatter, "served by rank 0 at {address}"),
            Self::Announced(by) => write!(formatter, "served by rank 0, and announced by {by}"),
            Self::File(path) => write!(formatter, "the file {}", path.display()),
            Self::Unknown { advice } => write!(formatter, "unknown: {advice}"),
        }
    }
}

/// This process's place in a job, as its launcher describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// What started it.
    pub launcher: Launcher,
    /// Its rank. Whether that is below `size` is for the rendezvous to check, with the other ranks.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Its place among the ranks on its host.
    pub local_rank: Option<usize>,
    /// The number of ranks on its host.
    pub local_size: Option<usize>,
    /// How the ranks find their store.
    pub store: StoreLocation,
    /// The launcher's name for the job, which keeps it apart from others in the same store.
    pub job: Option<String>,
}

impl Launch {
    pub(super) fn new(launcher: Launcher, rank: usize, size: usize) -> Self {
        let advice = "give every rank MASTER_ADDR and MASTER_PORT (rank 0's host, and a free port \
                      on it), or a store file";
        let store = StoreLocation::Unknown { advice };
        Self { launcher, rank, size, local_rank: None, local_size: None, store, job: None }
    }

    /// Whether the launcher says that all ranks are on this host.
    pub fn is_on_one_host(&self) -> bool {
        self.local_size == Some(self.size)
    }
}
