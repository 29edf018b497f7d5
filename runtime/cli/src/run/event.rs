//! What the supervisor hears from its own threads, and from the nodes of its job.
//!
//! Every node hears the same messages in the same order, so all reach the same conclusions.

use serde::{Deserialize, Serialize};

use super::blame::Evidence;
use super::roster::Member;

/// What wakes the supervisor.
#[derive(Debug)]
pub enum Event {
    ChildChanged,
    Signal {
        number: i32,
        from_guard: bool,
    },
    GuardDied,
    Heard(Message),
    /// A rank has sent a report.
    Reported,
    /// Something for the user to know.
    Note(String),
    /// Why node 0 has not been reached so far.
    Obstacle(String),
    BusFailed(String),
    BusClosed,
    OutputLost,
    OutputEnded {
        complete: bool,
    },
}

/// What the nodes of a job tell each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    Join(Member),
    /// Node 0 has refused a launcher that is not of this job, for this reason.
    TurnedAway(String),
    /// A rank has failed. The details follow in `Done`.
    Failing {
        node: usize,
    },
    /// The job ends for a reason other than a rank's failure.
    Stop {
        node: usize,
        reason: String,
    },
    /// The node has no process left.
    Done {
        node: usize,
        evidence: Evidence,
    },
    /// Node 0 has stopped hearing from this node.
    Lost {
        node: usize,
    },
}
