//! The clock of a job's pauses. Deadlines stand still while it runs.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A rank that froze while it was paused holds up the deadlines for no longer than this.
pub(super) const MAX_LEASE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Leases {
    ends: HashMap<usize, Instant>,
    /// Of this rank's own lease, also if that was no news.
    own_end: Option<Instant>,
    /// How long any lease had been held, and when that was.
    reading: Option<(Duration, Instant)>,
}

impl Leases {
    /// For how long, all told, at least one rank has held a lease.
    pub(super) fn paused_time(&self, now: Instant) -> Duration {
        let Some((total, at)) = self.reading else { return Duration::ZERO };
        let last_end = self.ends.values().max().map_or(at, |end| now.min(*end));
        total + last_end.saturating_duration_since(at)
    }

    pub(super) fn note_own(&mut self, length: Duration, now: Instant) {
        self.own_end = (!length.is_zero()).then(|| now + length.min(MAX_LEASE));
    }

    pub(super) fn holds_own(&self, now: Instant) -> bool {
        self.own_end.is_some_and(|end| now < end)
    }

    /// Whether the job needs to hear of this lease. With all ranks paused, a few speak for them.
    pub(super) fn is_news(&self, rank: usize, length: Duration, now: Instant) -> bool {
        let enough = now + length.min(MAX_LEASE) / 2;
        match length.is_zero() {
            true => self.ends.contains_key(&rank),
            false => !self.ends.iter().any(|(holder, end)| *holder != rank && *end > enough),
        }
    }

    /// Replaces the lease of `rank`. One of no length ends it.
    pub(super) fn grant(&mut self, rank: usize, length: Duration, now: Instant) {
        self.reading = Some((self.paused_time(now), now));
        self.ends.insert(rank, now + length.min(MAX_LEASE));
        if length.is_zero() {
            self.ends.remove(&rank);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_runs_while_any_lease_is_held() {
        let (mut leases, start) = (Leases::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        leases.grant(0, Duration::from_secs(3), at(10));
        leases.grant(1, Duration::from_secs(3), at(12));
        assert_eq!(
            [12, 14].map(|it| leases.is_news(2, Duration::from_secs(3), at(it))),
            [false, true]
        );
        leases.grant(0, Duration::ZERO, at(12));
        assert_eq!([13, 15, 99].map(|it| leases.paused_time(at(it)).as_secs()), [3, 5, 5]);
        leases.grant(0, Duration::MAX, at(100));
        assert_eq!(leases.paused_time(at(1000)), Duration::from_secs(5) + MAX_LEASE);
    }
}
