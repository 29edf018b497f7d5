//! What the supervisor hears from its own threads, and from the nodes of its job.
//!
//! Every node hears the same messages in the same order, so all reach the same conclusions.

use std::net::IpAddr;

use rankwise_transport::contact::Directory;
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
    /// The hub of an elastic job can't be reached, or can be again.
    Hub {
        is_away: bool,
    },
    Surveyed {
        generation: u64,
        finding: Finding,
    },
    BusFailed(String),
    BusClosed,
    OutputLost,
    OutputEnded {
        complete: bool,
    },
}

/// What came of asking the job's contact points.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// A member answered.
    Alive(Directory),
    Finished,
    /// Every member of the latest directory is gone.
    Deserted {
        /// The launcher that `--join` named is there, and may start the job again.
        is_attended: bool,
    },
    /// No member answered, but some may be out of reach.
    Unsure,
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
    /// Node 0 has stopped hearing from this node. In an elastic job it may come back.
    Lost {
        node: usize,
    },
    Elastic(Notice),
}

/// What only the nodes of an elastic job tell each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// The hub hears from this node, at this address.
    Present {
        node: usize,
        ip: IpAddr,
    },
    /// The node's launcher has exited, and so has no process.
    Left {
        node: usize,
    },
    Formed,
    /// A rank has failed before the job formed, as far as its node knew.
    FalseStart {
        node: usize,
    },
    /// The node has no member, and has found none elsewhere.
    Vacant {
        node: usize,
    },
    /// That is no longer so.
    Occupied {
        node: usize,
    },
    Finished,
    /// The node would take part in a restart. Its `Done` follows.
    Standby {
        node: usize,
        has_spare: bool,
        has_clean_exit: bool,
    },
    Restart {
        nodes: Vec<usize>,
    },
}
