//! What a look at a whole job gives.

use crate::health::{State, Status};

/// All ranks of a job at about one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobStatus {
    /// The command line of the rank that was asked. It is empty if none answered.
    pub command: String,
    /// By world rank.
    pub ranks: Vec<RankStatus>,
}

/// One rank in a [`JobStatus`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankStatus {
    /// The name of its host. It is empty for another host's rank if no rank of this one answered.
    pub host: String,
    /// Its process id there, if that is known.
    pub pid: Option<u32>,
    /// What it is doing.
    pub state: State,
    /// What it says of itself, if it has answered.
    pub status: Option<Status>,
    /// Where its program is, in lines that are safe to print. It is empty if that is not known.
    pub stack: String,
}
