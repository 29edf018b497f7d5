//! A call of PyTorch's that is under way.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use rankwise_collectives::{Error, RawBuffer, Received, Stream, Work};

use super::backend::Backend;
use super::error::{Fault, Outcome};
use crate::group::Tracked;
use crate::{exit, lock};

/// Only the first refusal that is never seen gets reported, so a group need not keep them all.
const MAX_UNSEEN: usize = 1 << 16;

/// A [`Work`] of any type.
pub(super) trait Part: Any + Debug + Send + Sync {
    fn is_completed(&self) -> bool;

    fn wait_completed(&self, limit: Option<Duration>) -> bool;

    fn wake_when_completed(&self, waker: &Waker);

    fn synchronize_stream(&self, stream: &Stream) -> Result<(), Error>;

    fn error(&self) -> Option<Error>;
}

impl<T: Send + 'static, B: Send + 'static> Part for Work<T, B> {
    fn is_completed(&self) -> bool {
        self.is_completed()
    }

    fn wait_completed(&self, limit: Option<Duration>) -> bool {
        self.wait_completed(limit)
    }

    fn wake_when_completed(&self, waker: &Waker) {
        self.wake_when_completed(waker);
    }

    fn synchronize_stream(&self, stream: &Stream) -> Result<(), Error> {
        self.synchronize_stream(stream)
    }

    fn error(&self) -> Option<Error> {
        self.error()
    }
}

#[derive(Debug)]
pub(super) struct Pending {
    backend: Arc<Backend>,
    /// They end in order.
    parts: Vec<Box<dyn Part>>,
    serial: u64,
    /// Whether a stream has been told to wait for it, and the caller has gone on.
    is_trusted: AtomicBool,
    is_examined: AtomicBool,
    is_tracked: AtomicBool,
}

impl Pending {
    pub(super) fn new(backend: Arc<Backend>, parts: Vec<Box<dyn Part>>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (is_trusted, is_examined, is_tracked) = Default::default();
        let serial = NEXT.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { backend, parts, serial, is_trusted, is_examined, is_tracked })
    }

    /// Has the group look at it when closing. A task tells the group itself.
    pub(super) fn tracked(self: Arc<Self>) -> Arc<Self> {
        if !self.is_inherited() {
            self.is_tracked.store(true, Ordering::Relaxed);
            self.backend.group.track(self.serial, Arc::<Self>::downgrade(&self));
        }
        self
    }

    /// A forked child has none of the group's threads, and their locks may be held for ever.
    pub(super) fn is_inherited(&self) -> bool {
        self.backend.birth.is_inherited()
    }

    pub(super) fn is_completed(&self) -> bool {
        self.parts.iter().all(|part| part.is_completed())
    }

    pub(super) fn wait(&self, limit: Option<Duration>) -> Outcome {
        // Once the last has ended, the others are about to.
        let limits = std::iter::once(limit).chain(std::iter::repeat(None));
        let wait =
            || self.parts.iter().rev().zip(limits).all(|(it, limit)| it.wait_completed(limit));
        if self.backend.call(|| Ok(wait()))? {
            return Ok(());
        }
        let limit = limit.unwrap_or_default();
        Err(Fault::refusal(format_args!(
            "the wait timed out after {limit:?}; the operation goes on"
        )))
    }

    /// If the operation is known to have failed, this waits for it instead. The caller then looks for
    /// an error, so none comes too early to be printed and too late to be raised.
    pub(super) fn precede(&self, stream: &Stream) -> Outcome {
        let precede = || Ok(self.parts.iter().all(|it| it.synchronize_stream(stream).is_ok()));
        if self.backend.call(precede)? {
            self.is_trusted.store(true, Ordering::SeqCst);
            return Ok(());
        }
        self.wait(None)
    }

    fn receive(&self) -> Option<&Work<(RawBuffer, Received), RawBuffer>> {
        (self.parts.first()?.as_ref() as &dyn Any).downcast_ref()
    }

    pub(super) fn source(&self) -> Option<usize> {
        Some(self.receive()?.received()?.source)
    }

    /// The first stands for all. Looking makes the library take them as seen.
    fn first_error(&self) -> Option<Error> {
        self.parts.iter().filter_map(|part| part.error()).reduce(|first, _| first)
    }

    /// From here on the error is ours to keep.
    fn keep(&self, error: &Error) {
        let mut unseen = lock(&self.backend.group.unseen_refusals);
        if !self.is_examined.swap(true, Ordering::Relaxed) {
            match error {
                // A receive may stand until the end, and then nothing was lost.
                Error::Failed(_) | Error::Closed if self.receive().is_some() => {}
                Error::Failed(_) => self.backend.group.note_lost_work(),
                _ if unseen.len() < MAX_UNSEEN => drop(unseen.insert(self.serial, error.clone())),
                _ => {}
            }
        }
    }

    fn examine(&self) -> Option<Error> {
        let error = self.first_error()?;
        if !self.backend.is_closed.load(Ordering::Relaxed) && !self.is_inherited() {
            self.keep(&error);
        }
        Some(error)
    }

    fn warn_if_trusted(&self, error: &Error) {
        if self.is_trusted.load(Ordering::SeqCst) {
            let warn =
                || exit::say(format_args!("a CUDA stream has gone on with bad data: {error}"));
            self.backend.warning.call_once(warn);
        }
    }

    pub(super) fn error(&self) -> Option<Box<Fault>> {
        let error = self.examine()?;
        Some(self.backend.fault(error).listed(self.backend.clone(), self.serial))
    }

    pub(super) fn when_completed(self: &Arc<Self>, callback: impl FnOnce() + Send + 'static) {
        // A receive may stand for ever.
        let (this, delay) =
            (self.clone(), self.receive().is_none().then(exit::Delay::for_operation));
        let waker = self.backend.callbacks.waker(move || {
            this.parts.iter().for_each(|part| _ = part.wait_completed(None));
            this.examine().iter().for_each(|error| this.warn_if_trusted(error));
            callback();
            drop(delay);
        });
        match self.parts.last() {
            Some(last) => last.wake_when_completed(&waker),
            None => waker.wake(),
        }
    }
}

impl Tracked for Pending {
    fn account(&self) {
        if let Some(error) = self.first_error() {
            self.keep(&error);
            self.warn_if_trusted(&error);
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if *self.is_tracked.get_mut() && !self.is_inherited() {
            self.backend.group.untrack(self.serial);
        }
    }
}
