//! What a rank notices and says while it waits for the others.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use super::Config;
use super::error::Hint;
use super::waiters::Waiter;
use crate::hints::Hints;
use crate::net::{deadline_after, time_left};
use crate::store::Store;

/// A wait is reported after this long, or after half the timeout.
const REPORT_AFTER: Duration = Duration::from_secs(30);
/// Most start-ups are over before a follower first looks at the list of waiters.
const FIRST_LOOK: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Progress<'a> {
    config: &'a Config,
    rank: usize,
    began: Instant,
    next_report: Cell<Instant>,
    last_report: RefCell<String>,
    next_look: Cell<Instant>,
    pub(super) hints: Hints,
}

impl<'a> Progress<'a> {
    pub(super) fn new(rank: usize, config: &'a Config) -> Self {
        let patience = REPORT_AFTER.min(config.timeout / 2);
        Self {
            config,
            rank,
            began: Instant::now(),
            next_report: Cell::new(deadline_after(patience)),
            last_report: RefCell::default(),
            next_look: Cell::new(deadline_after(FIRST_LOOK.min(patience))),
            hints: Hints::default(),
        }
    }

    pub(super) fn next_report(&self) -> Instant {
        self.next_report.get()
    }

    pub(super) fn is_report_due(&self) -> bool {
        Instant::now() >= self.next_report()
    }

    /// `pause`, or less if there is something to do sooner.
    pub(super) fn limit(&self, pause: Duration) -> Duration {
        pause.min(time_left(self.next_report().min(self.next_look.get())))
    }

    /// Says whom this rank waits for, unless that has been said.
    pub(super) fn report(&self, awaited: &str, hint: &str) {
        self.next_report.set(deadline_after(REPORT_AFTER));
        let text = format!("{awaited} to join{}", Hint(hint));
        if self.last_report.replace(text.clone()) != text {
            let (rank, waited) = (self.rank, self.began.elapsed());
            (self.config.warn)(format_args!("rank {rank} has waited {waited:.0?} for {text}"));
        }
    }

    pub(super) fn is_look_due(&self) -> bool {
        Instant::now() >= self.next_look.get()
    }

    /// Lets the ranks of other jobs in `store` see this one, and takes note of them.
    pub(super) fn look(&self, store: &dyn Store, me: &Waiter) {
        self.next_look.set(deadline_after(LOOK_EVERY));
        // A store that has failed will say so at its next use.
        me.sign(store).into_iter().flatten().for_each(|hint| self.hints.add(hint));
    }
}
