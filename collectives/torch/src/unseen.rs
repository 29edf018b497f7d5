//! What has become of a group's operations whose outcome the program may never ask for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rankwise_collectives::Error;
use rankwise_transport::mesh::Birth;

use crate::sync::lock;

/// Only the first refusal that is never seen gets reported, so a group need not keep them all.
const MAX_REFUSALS: usize = 1 << 16;

/// An operation that its group looks at when it closes. A task needs none of this, and tells it itself.
pub(crate) trait Tracked: Send + Sync {
    /// Passes its error, if it has one, to [`Entry::keep`].
    fn account(&self);
}

#[derive(Debug)]
pub(crate) struct Unseen {
    tracked: Mutex<BTreeMap<u64, Weak<dyn Tracked>>>,
    /// The errors that the binding has looked at and the program has not, by their operation.
    refusals: Mutex<BTreeMap<u64, Error>>,
    has_loss: AtomicBool,
    birth: Birth,
}

impl Unseen {
    pub(crate) fn new() -> Arc<Self> {
        let (tracked, refusals, has_loss) = Default::default();
        Arc::new(Self { tracked, refusals, has_loss, birth: Birth::now() })
    }

    /// A forked child has none of the group's threads, and their locks may be held for ever.
    pub(crate) fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    /// Notes that the group's failure has cost an operation.
    pub(crate) fn note_loss(&self) {
        self.has_loss.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_loss(&self) -> bool {
        self.has_loss.load(Ordering::Relaxed)
    }

    /// The program has been given the error of the operation with this number.
    pub(crate) fn note_shown(&self, serial: u64) {
        lock(&self.refusals).remove(&serial);
    }

    /// Accounts for every operation of a group that has closed, and returns the first refusal.
    pub(crate) fn settle(&self) -> Option<Error> {
        let tracked = std::mem::take(&mut *lock(&self.tracked));
        tracked.values().filter_map(Weak::upgrade).for_each(|it| it.account());
        std::mem::take(&mut *lock(&self.refusals)).into_values().next()
    }
}

/// One operation's place among its group's.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) unseen: Arc<Unseen>,
    pub(crate) serial: u64,
    is_tracked: AtomicBool,
    is_settled: AtomicBool,
}

impl Entry {
    pub(crate) fn new(unseen: &Arc<Unseen>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (is_tracked, is_settled) = Default::default();
        let serial = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { unseen: unseen.clone(), serial, is_tracked, is_settled }
    }

    /// Has the group look at `operation` when it closes, if that still lives.
    pub(crate) fn track(&self, operation: Weak<dyn Tracked>) {
        if !self.unseen.is_inherited() {
            self.is_tracked.store(true, Ordering::Relaxed);
            lock(&self.unseen.tracked).insert(self.serial, operation);
        }
    }

    /// Whether its outcome has still to be accounted for. A forked child doesn't answer for it.
    pub(crate) fn is_open(&self) -> bool {
        !self.is_settled.load(Ordering::Relaxed) && !self.unseen.is_inherited()
    }

    /// The program is being given the outcome.
    pub(crate) fn dismiss(&self) {
        self.is_settled.store(true, Ordering::Relaxed);
    }

    /// Keeps the operation's error, which the library takes as seen once anyone has looked at it.
    pub(crate) fn keep(&self, error: &Error) {
        let mut refusals = lock(&self.unseen.refusals);
        if self.is_settled.swap(true, Ordering::Relaxed) {
            return;
        }
        if error.failure().is_some() {
            self.unseen.note_loss();
        } else if refusals.len() < MAX_REFUSALS {
            refusals.insert(self.serial, error.clone());
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if *self.is_tracked.get_mut() && !self.unseen.is_inherited() {
            lock(&self.unseen.tracked).remove(&self.serial);
        }
    }
}
