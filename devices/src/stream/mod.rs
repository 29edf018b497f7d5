//! Ordered work on a device.

mod queue;

use std::fmt;
use std::sync::{Arc, Mutex};

use queue::{Queue, catch};

use crate::{DeviceId, Error, Result, lock};

/// Work that runs in the order in which it was submitted, one task at a time. Clones are the same
/// stream. Submitted work still runs when every handle has been dropped.
///
/// Whatever a task submits to its own stream is part of that task, and runs at once. A task that
/// panics yields [`Error::TaskPanicked`], and the tasks after it still run.
#[derive(Clone)]
pub struct Stream {
    queue: Arc<Queue>,
}

impl Stream {
    pub(crate) fn host() -> Self {
        Self { queue: Arc::default() }
    }

    /// The device that it belongs to.
    pub fn device(&self) -> DeviceId {
        DeviceId::Cpu
    }

    /// Has the stream's thread run `task` after all earlier work. Returns at once, unless 65,536
    /// tasks are waiting already.
    pub fn enqueue<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Pending<T> {
        let outcome = Arc::new(Mutex::new(None));
        let slot = outcome.clone();
        let submitted = self.queue.submit(Box::new(move || {
            let result = catch(task);
            let failure = result.as_ref().err().cloned();
            *lock(&slot) = Some(result);
            failure.map_or(Ok(()), Err)
        }));
        let (number, position) = submitted.unwrap_or_else(|(number, error)| {
            *lock(&outcome) = Some(Err(error));
            (number, 0)
        });
        Pending { done: Event { queue: self.queue.clone(), position }, number, outcome }
    }

    /// Waits for all earlier work, then runs `task` on this thread, ahead of all later work.
    ///
    /// It holds the stream as a lock would, so threads that nest `run` on two streams must agree
    /// on an order.
    ///
    /// # Errors
    /// [`Error::TaskPanicked`] if `task` panics.
    pub fn run<T>(&self, task: impl FnOnce() -> T) -> Result<T> {
        self.queue.run(task)
    }

    /// An event that happens when all work submitted so far has ended.
    pub fn record(&self) -> Event {
        Event { queue: self.queue.clone(), position: self.queue.position() }
    }

    /// Holds back later work until `event` has happened, without blocking the caller.
    pub fn wait(&self, event: &Event) {
        if !event.is_completed() {
            let event = event.clone();
            // A failure is kept for `synchronize`.
            let _ = self.queue.submit(Box::new(move || event.synchronize()));
        }
    }

    /// Blocks until all work submitted so far has ended.
    ///
    /// # Errors
    /// The oldest failure of that work, if neither [`Pending::wait`] nor an earlier call has
    /// reported it. The others are then forgotten.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }
}

/// A point in a [`Stream`]'s work.
#[derive(Clone)]
pub struct Event {
    queue: Arc<Queue>,
    /// It has happened when this many of the stream's tasks have ended.
    position: u64,
}

impl Event {
    /// Whether the work before it has ended.
    pub fn is_completed(&self) -> bool {
        self.queue.has_reached(self.position)
    }

    /// Blocks until the work before it has ended, successfully or not.
    ///
    /// # Errors
    /// [`Error::Deadlock`] if the caller is one of the tasks that it would wait for.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.wait_for(self.position)
    }
}

/// The result of an enqueued task. Dropping it cancels nothing.
pub struct Pending<T> {
    done: Event,
    number: u64,
    outcome: Arc<Mutex<Option<Result<T>>>>,
}

impl<T> Pending<T> {
    /// Whether the task has ended, so that [`wait`](Self::wait) would not block.
    pub fn is_completed(&self) -> bool {
        self.done.is_completed()
    }

    /// The event of the task's end.
    pub fn event(&self) -> Event {
        self.done.clone()
    }

    /// Blocks until the task has ended and dropped what it captured, and returns its result.
    ///
    /// # Errors
    /// [`Error::TaskPanicked`]; [`Error::NoThread`] if it could not be run; [`Error::Deadlock`] if
    /// the caller is an earlier task of the same stream; [`Error::Forked`].
    pub fn wait(self) -> Result<T> {
        self.done.synchronize()?;
        let outcome = lock(&self.outcome).take().unwrap_or(Err(Error::Forked));
        if outcome.is_err() {
            self.done.queue.forget_failure(self.number);
        }
        outcome
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.device())
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("completed", &self.is_completed()).finish()
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("completed", &self.is_completed()).finish()
    }
}
