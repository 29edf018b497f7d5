//! Why a job did not form.

use std::fmt;
use std::time::Duration;

use crate::launch::LaunchError;
use crate::net::NetError;
use crate::store::StoreError;

/// Why a job did not form. All ranks that arrived get the same error for a fault of the job.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RendezvousError {
    /// Time ran out.
    #[error(
        "{} of {size} did not join within {timeout:?}{}",
        crate::text::numbered("rank", ranks),
        Hint(hint)
    )]
    Missing {
        /// The ranks that did not come. If rank 0 is one, no others are known.
        ranks: Vec<usize>,
        /// The size of the job.
        size: usize,
        /// The timeout that ran out.
        timeout: Duration,
        /// Anything else that was seen and may explain it, or nothing.
        hint: String,
    },
    /// Two processes have the same rank.
    #[error(
        "two processes claim rank {}: pid {} on {} and pid {} on {}",
        first.rank, first.pid, first.host_name, second.pid, second.host_name
    )]
    DuplicateRank {
        /// The one that came first.
        first: Box<Claimant>,
        /// The other.
        second: Box<Claimant>,
    },
    /// Two ranks disagree about the size of the job.
    #[error("{first} has world size {first_size}, but {second} has world size {second_size}")]
    SizeMismatch {
        /// Rank 0.
        first: Box<Claimant>,
        /// Its size.
        first_size: usize,
        /// A rank that differs.
        second: Box<Claimant>,
        /// Its size.
        second_size: usize,
    },
    /// Two ranks have different [`Config::settings`](super::Config::settings).
    #[error("{first} has the settings `{first_settings}`, but {second} has `{second_settings}`")]
    SettingsMismatch {
        /// Rank 0.
        first: Box<Claimant>,
        /// Its settings.
        first_settings: String,
        /// A rank that differs.
        second: Box<Claimant>,
        /// Its settings.
        second_settings: String,
    },
    /// Two ranks run releases that cannot work together.
    #[error(
        "rank 0 speaks version {leader_version} of the rankwise protocol, but rank {rank} speaks \
         version {version}. Run the same release everywhere"
    )]
    VersionMismatch {
        /// Rank 0's version.
        leader_version: u32,
        /// A rank that differs.
        rank: usize,
        /// Its version.
        version: u32,
    },
    /// A rank is not below the size.
    #[error("rank {rank} is out of range for world size {size}")]
    BadRank {
        /// The rank.
        rank: usize,
        /// The size.
        size: usize,
    },
    /// Another rank arrived, but could not go on.
    #[error("{who} cannot start: {reason}")]
    RankFailed {
        /// That rank.
        who: Box<Claimant>,
        /// Its own error.
        reason: String,
    },
    /// The size, or a field of the [`Config`](super::Config), is out of range.
    #[error("{0}")]
    BadConfig(String),
    /// The system refused something that every rank needs.
    #[error("{0}")]
    System(String),
    /// The launcher's variables or services cannot be used.
    #[error(transparent)]
    Launch(#[from] LaunchError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// This rank cannot listen.
    #[error(transparent)]
    Net(#[from] NetError),
}

/// A process that came to a rendezvous.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claimant {
    /// The rank that it claimed.
    pub rank: usize,
    /// The name of its host.
    pub host_name: String,
    /// Its process id.
    pub pid: u32,
}

impl fmt::Display for Claimant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {} (pid {} on {})", self.rank, self.pid, self.host_name)
    }
}

pub(super) struct Hint<'a>(pub(super) &'a str);

impl fmt::Display for Hint<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { Ok(()) } else { write!(formatter, " ({})", self.0) }
    }
}
