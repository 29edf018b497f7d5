//! A call of PyTorch's that is under way.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rankwise_collectives::{Error, RawBuffer, Received, Stream, Work};

use super::backend::Backend;
use super::error::{Fault, Outcome};
use super::part::Part;
use crate::exit;
use crate::unseen::{Entry, Tracked};

#[derive(Debug)]
pub(super) struct Pending {
    backend: Arc<Backend>,
    /// They end in order.
    parts: Vec<Box<dyn Part>>,
    entry: Entry,
}

impl Pending {
    /// If starting is interrupted, this waits for what has been started, whose memory is borrowed.
    pub(super) fn start(
        backend: &Arc<Backend>,
        started: impl Iterator<Item = Box<dyn Part>>,
    ) -> Outcome<Arc<Self>> {
        let mut parts = Vec::new();
        let outcome = backend.call(|| {
            // Nothing would report this error later.
            if backend.is_closed.load(Ordering::Relaxed) {
                return Err(Error::Closed);
            }
            backend.group.note_start();
            parts.extend(started);
            Ok(())
        });
        outcome.inspect_err(|_| parts.iter().for_each(|part| _ = part.wait_completed(None)))?;
        let entry = Entry::new(&backend.group.unseen);
        Ok(Arc::new(Self { backend: backend.clone(), parts, entry }))
    }

    /// Has the group look at it when closing. A task tells the group itself.
    pub(super) fn tracked(self: Arc<Self>) -> Arc<Self> {
        self.entry.track(Arc::<Self>::downgrade(&self));
        self
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.entry.unseen.is_inherited()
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
        if self.backend.call(precede)? { Ok(()) } else { self.wait(None) }
    }

    fn receive(&self) -> Option<&Work<(RawBuffer, Received), RawBuffer>> {
        (self.parts.first()?.as_ref() as &dyn Any).downcast_ref()
    }

    pub(super) fn source(&self) -> Option<usize> {
        Some(self.receive()?.received()?.source)
    }

    /// The first stands for all. Looking makes the library take a refusal as seen.
    fn first_error(&self) -> Option<Error> {
        self.parts.iter().filter_map(|part| part.error()).reduce(|first, _| first)
    }

    fn keep(&self, error: &Error) {
        // A receive may stand until the end, and then nothing was lost.
        if !matches!(error, Error::Failed(_) | Error::Closed) || self.receive().is_none() {
            self.entry.keep(error);
        }
    }

    fn examine(&self) -> Option<Error> {
        let error = self.first_error()?;
        if !self.backend.is_closed.load(Ordering::Relaxed) && !self.is_inherited() {
            self.keep(&error);
        }
        Some(error)
    }

    pub(super) fn error(&self) -> Option<Box<Fault>> {
        let error = self.examine()?;
        Some(self.backend.fault(error).listed(&self.entry))
    }

    pub(super) fn when_completed(self: &Arc<Self>, callback: impl FnOnce() + Send + 'static) {
        // A receive may stand for ever.
        let (this, delay) =
            (self.clone(), self.receive().is_none().then(exit::Delay::for_operation));
        let waker = self.backend.callbacks.waker(move || {
            this.parts.iter().for_each(|part| _ = part.wait_completed(None));
            this.examine();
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
        self.first_error().inspect(|error| self.keep(error));
    }
}
