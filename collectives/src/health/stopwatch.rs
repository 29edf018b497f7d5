//! How long a rank's program has waited for other ranks, in all its groups.
//!
//! The program waits while one of its threads is idle in a call, or is blocked on an operation in
//! which a progress thread is idle. Whatever an operation waits beside the computation is free.

use std::time::{Duration, Instant};

/// What an operation can be idle in. Where several are, the first counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// A collective in which all ranks have the same part.
    Symmetric,
    /// A collective with a root.
    Rooted,
    Message,
}

const CLASSES: usize = 3;

/// What a thread does while it is on the stopwatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    /// One of the program's threads waits for a peer.
    Program(Class),
    /// A progress thread does.
    Background(Class),
    /// One of the program's threads waits for a progress thread.
    Blocked,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Stopwatch {
    /// How many threads are in each kind of pause.
    program: [u32; CLASSES],
    background: [u32; CLASSES],
    blocked: u32,
    /// When those last changed. The totals run up to then.
    changed: Option<Instant>,
    totals: [Duration; CLASSES],
    blocked_time: Duration,
    waiting_since: Option<Instant>,
}

impl Stopwatch {
    fn class(&self) -> Option<usize> {
        let first = |counts: &[u32]| counts.iter().position(|&count| count > 0);
        first(&self.program).or(first(&self.background).filter(|_| self.blocked > 0))
    }

    pub(super) fn start(&mut self, pause: Pause, at: Instant) {
        self.change(pause, at, 1);
    }

    pub(super) fn stop(&mut self, pause: Pause, at: Instant) {
        self.change(pause, at, -1);
    }

    fn change(&mut self, pause: Pause, at: Instant, by: i32) {
        // A pause is entered only once it has become long, so it may have begun before the last.
        let at = self.changed.map_or(at, |changed| changed.max(at));
        (self.totals, self.blocked_time) = (self.totals(at), self.blocked_time(at));
        self.changed = Some(at);
        let count = match pause {
            Pause::Program(class) => &mut self.program[class as usize],
            Pause::Background(class) => &mut self.background[class as usize],
            Pause::Blocked => &mut self.blocked,
        };
        *count = count.saturating_add_signed(by);
        self.waiting_since = self.class().map(|_| self.waiting_since.unwrap_or(at));
    }

    /// For each [`Class`], with the wait that is under way.
    pub(super) fn totals(&self, now: Instant) -> [Duration; CLASSES] {
        let mut totals = self.totals;
        if let (Some(class), Some(changed)) = (self.class(), self.changed) {
            totals[class] += now.saturating_duration_since(changed);
        }
        totals
    }

    /// For how long the program has been blocked on progress threads that were not idle.
    pub(super) fn blocked_time(&self, now: Instant) -> Duration {
        let since = self.changed.filter(|_| self.blocked > 0 && self.class().is_none());
        self.blocked_time + now.saturating_duration_since(since.unwrap_or(now))
    }

    /// For how long the program has been waiting, if it is.
    pub(super) fn waiting(&self, now: Instant) -> Option<Duration> {
        self.waiting_since.map(|since| now.saturating_duration_since(since))
    }
}

#[cfg(test)]
mod tests {
    use super::Class::{Message, Symmetric};
    use super::*;

    /// The totals at second 100, after pauses that last from one second to another.
    fn totals(pauses: &[(Pause, u64, u64)]) -> [u64; CLASSES] {
        let (mut watch, start) = (Stopwatch::default(), Instant::now());
        for second in 0..100 {
            let at = start + Duration::from_secs(second);
            pauses.iter().filter(|it| it.1 == second).for_each(|it| watch.start(it.0, at));
            pauses.iter().filter(|it| it.2 == second).for_each(|it| watch.stop(it.0, at));
        }
        watch.totals(start + Duration::from_secs(100)).map(|total| total.as_secs())
    }

    #[test]
    fn a_progress_thread_counts_only_while_the_program_is_blocked() {
        let idle = (Pause::Background(Symmetric), 10, 30);
        assert_eq!(totals(&[idle]), [0; 3]);
        assert_eq!(totals(&[(Pause::Blocked, 25, 40)]), [0; 3]);
        assert_eq!(totals(&[idle, (Pause::Blocked, 25, 40)]), [5, 0, 0]);
    }

    #[test]
    fn waits_that_overlap_count_once_and_one_under_way_counts_too() {
        let [symmetric, message] = [Symmetric, Message].map(Pause::Program);
        assert_eq!(totals(&[(symmetric, 0, 10), (symmetric, 5, 20)]), [20, 0, 0]);
        assert_eq!(totals(&[(symmetric, 0, 10), (message, 5, 999)]), [10, 0, 90]);
    }
}
