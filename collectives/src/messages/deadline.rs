//! When a thread that drives the mailbox gives up.
//!
//! Only traffic with a rank puts off the deadline of what is needed from that rank. Otherwise a
//! receive from a frozen rank would wait for as long as any other rank kept talking.

use std::time::{Duration, Instant};

use crate::health::{Awaited, Health, Pace, Subject, Wait};
use crate::{Call, Error};

/// How often a thread that is too busy to sleep looks at the deadline.
const INTERVAL: Duration = Duration::from_millis(20);

/// Something that the mailbox needs, with a count that grows as that rank's bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark {
    pub(super) peer: Option<usize>,
    pub(super) sending: bool,
    pub(super) moved: u64,
}

pub(super) struct Deadline<'a> {
    health: &'a Health,
    /// Counts from when `silent` was last filled.
    wait: Wait<'a>,
    /// What has been needed all that time, with no byte moving.
    silent: Vec<Mark>,
    /// Since when nothing at all has moved.
    idle_since: Option<Instant>,
    checked: Option<Instant>,
}

impl<'a> Deadline<'a> {
    #[inline]
    pub(super) fn new(health: &'a Health, pace: Pace) -> Self {
        // The waiting time is counted by the loop that has this.
        let wait = Wait::on(Subject::Other, health, pace);
        Self { health, wait, silent: Vec::new(), idle_since: None, checked: None }
    }

    /// Notes that something has moved, and says whether it is time for a [`check`](Self::check).
    pub(super) fn progressed(&mut self) -> bool {
        let now = Instant::now();
        self.idle_since = None;
        self.health.is_alarmed() || now - *self.checked.get_or_insert(now) >= INTERVAL
    }

    /// Fails if a need is hopeless or overdue, and otherwise says how long to sleep at most.
    pub(super) fn check(&mut self, call: Call, mut needs: Vec<Mark>) -> Result<Duration, Error> {
        let now = *self.checked.insert(Instant::now());
        needs.sort_unstable();
        self.silent.retain(|mark| needs.binary_search(mark).is_ok());
        if self.silent.is_empty() {
            self.wait.progressed();
            self.silent.clone_from(&needs);
        }
        if needs.is_empty() {
            return Ok(Duration::MAX);
        }
        let idle_since = *self.idle_since.get_or_insert(now);
        let limit = self.wait.check(call, &awaited(&self.silent))?;
        Ok(limit.min(self.health.check_absences(call, &awaited(&needs), idle_since)?))
    }
}

fn awaited(marks: &[Mark]) -> Vec<Awaited> {
    let awaited = |mark: &Mark| match mark.peer {
        None => Awaited::Anyone,
        Some(peer) if mark.sending => Awaited::Taker(peer),
        Some(peer) => Awaited::Message(peer),
    };
    marks.iter().map(awaited).collect()
}
