//! Works out, from a launcher's variables, which rank this process is and where the store is.

mod detect;
mod identity;
mod kubeflow;
mod messenger;
mod nesting;
mod pmi;
mod slurm;

use std::fmt;
use std::path::PathBuf;

pub(crate) use identity::Identity;
pub use messenger::Messenger;

use crate::net::HostPort;
use detect::Variables;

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
    fn new(launcher: Launcher, rank: usize, size: usize) -> Self {
        let advice = "give every rank MASTER_ADDR and MASTER_PORT (rank 0's host, and a free port \
                      on it), or a store file";
        let store = StoreLocation::Unknown { advice };
        Self { launcher, rank, size, local_rank: None, local_size: None, store, job: None }
    }

    /// Reads this process's environment. `None` means that no launcher started it.
    ///
    /// Under a launcher that sets `PMIX_RANK` and no size, this asks PMIx for the size.
    pub fn detect() -> Result<Option<Self>, LaunchError> {
        detect::detect(&Variables::OF_PROCESS)
    }

    /// Like [`detect`](Self::detect), for the variables that `lookup` gives. White space around a
    /// value is ignored, and an empty one counts as unset.
    ///
    /// ```
    /// use rankwise_transport::launch::{Launch, Launcher};
    ///
    /// let launch = Launch::detect_from(|name| match name {
    ///     "OMPI_COMM_WORLD_RANK" => Some("1".into()),
    ///     "OMPI_COMM_WORLD_SIZE" => Some("4".into()),
    ///     _ => None,
    /// })?;
    /// assert_eq!(launch.map(|l| (l.launcher, l.rank, l.size)), Some((Launcher::OpenMpi, 1, 4)));
    /// # Ok::<(), rankwise_transport::launch::LaunchError>(())
    /// ```
    pub fn detect_from(
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, LaunchError> {
        detect::detect(&Variables::given(&lookup))
    }

    /// Whether the launcher says that all ranks are on this host.
    pub fn is_on_one_host(&self) -> bool {
        self.local_size == Some(self.size)
    }
}

/// Why a launcher's variables or services cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// A variable cannot be parsed.
    #[error("{name} is {value:?}, but should be {expected}")]
    BadVariable {
        /// Its name.
        name: &'static str,
        /// Its value.
        value: String,
        /// What it should hold.
        expected: &'static str,
    },
    /// One variable of a pair is set.
    #[error("{present} is set, but {absent} is not")]
    MissingVariable {
        /// The one that is set.
        present: &'static str,
        /// The other.
        absent: &'static str,
    },
    /// `RANK` and `WORLD_SIZE` describe a job of one, inside a launcher that started several.
    #[error(
        "WORLD_SIZE is 1, but {launcher} started {size} processes. Unset RANK and WORLD_SIZE to \
         make them one job, or that launcher's variables to run each alone"
    )]
    Contradiction {
        /// The launcher.
        launcher: Launcher,
        /// Its number of ranks.
        size: usize,
    },
    /// The only rank of torchrun or `rankwise run` is a launcher that started several.
    #[error(
        "`{outer}` made a job of one rank, but inside it {launcher} started {size} \
         processes. Use only one of the two launchers"
    )]
    Nested {
        /// The outer launcher.
        outer: Launcher,
        /// The inner launcher.
        launcher: Launcher,
        /// Its number of ranks.
        size: usize,
    },
    /// Kubeflow's variables ask for what only torchrun can do.
    #[error(
        "{name} is {value:?}, but this process was not started by torchrun, which reads that. \
         Start it with `torchrun --no-python`, or set RANK and WORLD_SIZE"
    )]
    NeedsTorchrun {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
    },
    /// Only PMIx knows the size of the job, and it cannot be asked.
    #[error(
        "PMIX_RANK is set, but PMIx does not tell the job's size: {0}. Set RANK and WORLD_SIZE"
    )]
    NoSize(String),
    /// The ranks have no way to meet.
    #[error("cannot find the other ranks: {advice}")]
    NoStore {
        /// What to set.
        advice: &'static str,
    },
    /// The launcher did not pass on rank 0's address.
    #[error(
        "cannot get rank 0's address through {messenger}: {reason}. Give every rank MASTER_ADDR, \
         the name of rank 0's host, in its place"
    )]
    Messenger {
        /// The service that was tried.
        messenger: Messenger,
        /// How it failed.
        reason: String,
    },
    /// Some rank never asked the launcher for rank 0's address.
    #[error(
        "not every rank joined in time, or only some have a token, and {0} cannot say which are \
         missing"
    )]
    MessengerTimeout(Messenger),
}
