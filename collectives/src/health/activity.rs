//! What a rank's program has done in all its groups. Any thread may look.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::stopwatch::{Pause, Stopwatch};
use crate::site::Site;
use crate::{Call, lock};

#[derive(Debug)]
pub(crate) struct Activity {
    began: Instant,
    stopwatch: Mutex<Stopwatch>,
    steps: AtomicU64,
    /// One bit for messages with lower ranks, and one for those with higher ones.
    directions: AtomicU8,
    /// A send or a receive that has stalled. Their record doesn't tell which have ended.
    pub(super) stalled_message: Mutex<Option<(Call, Option<Site>)>>,
}

/// The stopwatch at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Times {
    pub(crate) elapsed: Duration,
    /// For each [`Class`](super::stopwatch::Class).
    pub(crate) waited: [Duration; 3],
    pub(crate) waiting: Option<Duration>,
    /// How long the program has been blocked on progress threads that were not idle.
    pub(crate) blocked: Duration,
}

impl Default for Activity {
    fn default() -> Self {
        let (stopwatch, steps, directions, stalled_message) = Default::default();
        Self { began: Instant::now(), stopwatch, steps, directions, stalled_message }
    }
}

impl Activity {
    pub(super) fn start(&self, pause: Pause, at: Instant) {
        lock(&self.stopwatch).start(pause, at);
    }

    pub(super) fn stop(&self, pause: Pause, at: Instant) {
        lock(&self.stopwatch).stop(pause, at);
    }

    pub(crate) fn times(&self) -> Times {
        let (watch, now) = (lock(&self.stopwatch), Instant::now());
        Times {
            elapsed: now - self.began,
            waited: watch.totals(now),
            waiting: watch.waiting(now),
            blocked: watch.blocked_time(now),
        }
    }

    pub(crate) fn count_step(&self) {
        self.steps.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn steps(&self) -> u64 {
        self.steps.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn note_message(&self, is_with_higher_rank: bool) {
        let bit = 1 << u8::from(is_with_higher_rank);
        if self.directions.load(Ordering::Relaxed) & bit == 0 {
            self.directions.fetch_or(bit, Ordering::Relaxed);
        }
    }

    /// The directions of the messages since this was last called.
    pub(crate) fn take_directions(&self) -> u8 {
        self.directions.swap(0, Ordering::Relaxed)
    }
}
