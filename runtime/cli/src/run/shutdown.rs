//! The steps from a running job to none.

use std::time::Duration;

use super::awake;

/// How long processes may take to end by themselves. Survivors of a failure use it to print their
/// own errors, which they get within a second.
pub const GRACE: Duration = Duration::from_secs(2);
/// SIGKILL is repeated this often, since a process may fork just before it is hit.
pub const KILL_INTERVAL: Duration = Duration::from_millis(20);
/// How long to wait for killed processes. One that is stuck in a driver may never go.
pub const KILL_PATIENCE: Duration = Duration::from_secs(30);

/// Phases only ever advance, which is why they are ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Waiting for the other nodes.
    Forming,
    Running,
    /// Waiting for processes to end by themselves.
    Grace,
    /// Processes have been asked to end.
    Asked,
    Killing,
    /// This node's processes are gone; waiting for the other nodes.
    Done,
}

#[derive(Debug)]
pub struct Shutdown {
    phase: Phase,
    /// On the clock that stands still in a suspension.
    deadline: Option<Duration>,
    /// How far off that was when it was set.
    allowance: Duration,
}

impl Shutdown {
    pub fn new() -> Self {
        Self { phase: Phase::Forming, deadline: None, allowance: Duration::ZERO }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Moves on to `phase` unless it has been reached already, and says whether it moved.
    pub fn advance(&mut self, phase: Phase, lasts: Option<Duration>) -> bool {
        let moves = phase > self.phase;
        if moves {
            *self = Self { phase, ..Self::new() };
            lasts.into_iter().for_each(|time| self.end_within(time));
        }
        moves
    }

    /// Brings the end of this phase forward to at most `time` from now.
    pub fn end_within(&mut self, time: Duration) {
        let end = awake::now().checked_add(time);
        if end.is_some_and(|end| self.deadline.is_none_or(|deadline| end < deadline)) {
            (self.deadline, self.allowance) = (end, time);
        }
    }

    pub fn allowance(&self) -> Duration {
        self.allowance
    }

    /// Whether this phase's time is up. It says so once.
    pub fn take_expired(&mut self) -> bool {
        self.deadline.take_if(|deadline| *deadline <= awake::now()).is_some()
    }

    /// How long until there is something to do, if no event comes first.
    pub fn time_left(&self) -> Option<Duration> {
        match self.phase {
            Phase::Killing => Some(KILL_INTERVAL),
            _ => self.deadline.map(|deadline| deadline.saturating_sub(awake::now())),
        }
    }
}
