//! Works out, from a launcher's variables, which rank this process is and where the store is.

mod detect;
mod pmi;
mod slurm;

use std::fmt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Instant;

use crate::net::{HostPort, time_left};
use crate::sys;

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

/// A launcher's service for passing a few bytes between ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Messenger {
    /// PMI-1, on this inherited descriptor.
    Pmi(i32),
    /// PMIx, through the launcher's own library.
    Pmix,
}

impl fmt::Display for Messenger {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Pmix { "PMIx" } else { "PMI" })
    }
}

impl Messenger {
    /// Passes rank 0's `text` to all ranks, each of which must call this, and only once.
    pub(crate) fn broadcast(
        &self,
        text: Option<String>,
        deadline: Instant,
    ) -> Result<String, LaunchError> {
        let outcome = match self {
            Self::Pmi(descriptor) => sys::launcher::inherited_socket(*descriptor)
                .and_then(|socket| pmi::broadcast(&socket.into(), text, deadline)),
            Self::Pmix => pmix_broadcast(text, deadline),
        };
        outcome.map_err(|error| match error.kind() {
            std::io::ErrorKind::TimedOut => LaunchError::MessengerTimeout(self.clone()),
            _ => LaunchError::Messenger { messenger: self.clone(), reason: error.to_string() },
        })
    }
}

/// PMIx's calls block without limit, so they run on a thread that can be left behind.
fn pmix_broadcast(text: Option<String>, deadline: Instant) -> std::io::Result<String> {
    let (sender, receiver) = mpsc::channel();
    let builder = std::thread::Builder::new().name("rankwise-pmix".into());
    builder.spawn(move || sender.send(sys::launcher::pmix_broadcast(text.as_deref())))?;
    receiver.recv_timeout(time_left(deadline)).map_err(|_| std::io::ErrorKind::TimedOut)?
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
    /// Reads this process's environment. `None` means that no launcher started it.
    pub fn detect() -> Result<Option<Self>, LaunchError> {
        Self::detect_from(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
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
        detect::detect(&detect::Variables(&lookup))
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
    #[error("not every rank joined in time, and {0} cannot say which are missing")]
    MessengerTimeout(Messenger),
}
