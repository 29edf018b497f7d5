//! What an operation and its handle share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use rankwise_devices::Stream;

use super::failed::Failed;
use crate::health::{Health, UnseenError};
use crate::{Error, lock};

/// How far an operation has come.
#[derive(Debug, Default)]
pub(crate) struct Stage {
    /// Set as a collective leaves the queue, and ordered by the engine's lock.
    pub(crate) begun: AtomicBool,
    done: AtomicBool,
}

impl Stage {
    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.done.load(Ordering::Acquire)
    }
}

/// Whatever runs operations, as a waiter sees it.
pub(crate) trait Driver: Send + Sync {
    /// Lends it this thread until the operation is done, or until that would be of no use.
    fn help(&self, stage: &Stage);

    /// Makes sure that it gets going now, since somebody is interested.
    fn hurry(&self);

    fn health(&self) -> &Arc<Health>;
}

/// An operation that streams can wait for.
pub(crate) trait Precede: Send + Sync {
    /// Makes `stream` wait, or else its buffers' streams. False if the host has to wait instead.
    fn precede(&self, stream: Option<&Stream>) -> bool;

    /// Whether it is part of a graph, in which streams must wait for it though the host need not.
    fn is_captured(&self) -> bool {
        false
    }
}

/// What a [`Work`](crate::Work) that yields `T` needs of such an operation.
pub(crate) trait OnDevice<T>: Precede {
    /// The buffers, and where the outcome will then be left, unless the operation has ended.
    fn hand_back(&self) -> Option<(T, Arc<Slot<(), ()>>)>;
}

pub(super) struct Contents<T, B> {
    pub(super) outcome: Option<Result<T, Failed<B>>>,
    /// Present while the outcome is an error that the program has not been shown.
    pub(super) unseen: Option<UnseenError>,
    pub(super) is_dismissed: bool,
    pub(super) waker: Option<Waker>,
    sleepers: usize,
}

impl<T, B> Contents<T, B> {
    #[inline]
    pub(super) fn show(&mut self) -> &mut Option<Result<T, Failed<B>>> {
        if let Some(unseen) = self.unseen.take() {
            unseen.mark_seen();
        }
        &mut self.outcome
    }
}

/// Where an operation leaves its outcome.
pub(crate) struct Slot<T, B> {
    pub(crate) stage: Stage,
    pub(super) contents: Mutex<Contents<T, B>>,
    filled: Condvar,
}

impl<T, B> Slot<T, B> {
    pub(crate) fn new() -> Arc<Self> {
        let contents = Mutex::new(Contents {
            outcome: None,
            unseen: None,
            is_dismissed: false,
            waker: None,
            sleepers: 0,
        });
        Arc::new(Self { stage: Stage::default(), contents, filled: Condvar::new() })
    }

    pub(crate) fn fill(&self, value: T) {
        self.finish(lock(&self.contents), Ok(value));
    }

    #[cold]
    pub(crate) fn fail(&self, error: Error, buffer: B, health: &Health) {
        let mut contents = lock(&self.contents);
        if !contents.is_dismissed {
            contents.unseen = health.note_unseen(&error);
        }
        self.finish(contents, Err(Failed { error, buffer: Some(buffer) }));
    }

    fn finish(&self, mut contents: MutexGuard<'_, Contents<T, B>>, outcome: Result<T, Failed<B>>) {
        contents.outcome = Some(outcome);
        self.stage.done.store(true, Ordering::Release);
        if contents.sleepers > 0 {
            self.filled.notify_all();
        }
        let waker = contents.waker.take();
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
    }

    pub(super) fn wait(&self, limit: Duration) {
        let mut contents = lock(&self.contents);
        contents.sleepers += 1;
        let waited = self.filled.wait_timeout_while(contents, limit, |_| !self.stage.is_done());
        waited.unwrap_or_else(PoisonError::into_inner).0.sleepers -= 1;
    }
}
