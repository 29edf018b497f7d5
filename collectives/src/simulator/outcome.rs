//! How a run ends.

use std::time::Duration;

use crate::Algorithm;

/// What a run found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The family that ran.
    pub algorithm: Algorithm,
    /// From a common start until the last rank is done.
    pub time: Duration,
    /// Messages between all ranks, within hosts too.
    pub messages: u64,
    /// The bytes that left each host. Hosts are in the order of their lowest ranks.
    pub sent_bytes: Vec<u64>,
    /// The bytes that entered each host.
    pub received_bytes: Vec<u64>,
    /// The bytes that each rank sent to other hosts or received from them.
    pub network_bytes_of_ranks: Vec<u64>,
    /// A hash of the outputs, if results were checked. It differs between runs that would round
    /// any sum differently.
    pub digest: u64,
}

/// Why a run failed. Anything but [`Invalid`](Self::Invalid) is a bug in a schedule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The simulation's settings make no sense.
    #[error("invalid simulation: {0}")]
    Invalid(String),
    /// No rank can go on, and some are not done.
    #[error("deadlock of {stuck} ranks: rank {rank} waits for {waiting_for}")]
    Deadlock {
        /// How many ranks are not done.
        stuck: usize,
        /// The lowest of them.
        rank: usize,
        /// Its oldest pending transfer.
        waiting_for: String,
    },
    /// A step broke a rule of the execution model.
    #[error("rank {rank}, {step}: {problem}")]
    BadStep {
        /// Whose step it was.
        rank: usize,
        /// The step.
        step: String,
        /// The rule.
        problem: &'static str,
    },
    /// An output is wrong, or would not have the promised bits.
    #[error("rank {rank}, element {element}: {problem}")]
    WrongResult {
        /// Whose output it is.
        rank: usize,
        /// The first wrong element.
        element: usize,
        /// What is wrong with it.
        problem: &'static str,
    },
}

pub(super) fn require(condition: bool, problem: impl FnOnce() -> String) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(Failure::Invalid(problem())) }
}
