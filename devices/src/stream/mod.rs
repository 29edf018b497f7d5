//! Ordered work on a device.

#[allow(unsafe_code)]
mod counter;
mod event;
#[allow(unsafe_code)]
mod gpu;
mod queue;

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex};

pub use counter::Counter;
use event::Point;
pub use event::{Event, Pending};
pub(crate) use gpu::{GpuEvent, GpuStream, Rows, Word};
use queue::{Queue, catch};

use crate::{DeviceId, Result, lock};

/// Work that runs in the order in which it was submitted, one task at a time. Clones are the same
/// stream. Submitted work still runs when every handle has been dropped.
///
/// Whatever a task submits to its own stream is part of that task, and runs at once. A task that
/// panics yields [`TaskPanicked`](crate::Error::TaskPanicked), and the tasks after it still run.
///
/// A GPU's stream orders kernels and copies. Its tasks run on the host, in order, each after the GPU
/// work that was submitted before it. They hold back no GPU work, and so are free to queue more.
///
/// A forked child can go on using a stream of the CPU. Tasks that had not ended stay with the
/// parent, and waiting for them gives [`Forked`](crate::Error::Forked). Don't fork while another
/// thread is submitting work.
#[derive(Clone)]
pub struct Stream {
    queue: Arc<Queue>,
    gpu: Option<Arc<dyn GpuStream>>,
}

impl UnwindSafe for Stream {}
impl RefUnwindSafe for Stream {}

impl Stream {
    pub(crate) fn host() -> Self {
        Self { queue: Arc::default(), gpu: None }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn on_gpu(gpu: impl GpuStream + 'static) -> Self {
        Self { queue: Arc::default(), gpu: Some(Arc::new(gpu)) }
    }

    #[inline]
    pub(crate) fn gpu(&self) -> Option<&dyn GpuStream> {
        self.gpu.as_deref()
    }

    /// Itself, if it can be the home stream of memory.
    #[inline]
    pub(crate) fn as_home(&self) -> Option<&Stream> {
        self.gpu.is_some().then_some(self)
    }

    /// The device that it belongs to.
    #[inline]
    pub fn device(&self) -> DeviceId {
        self.gpu().map_or(DeviceId::Cpu, |gpu| gpu.device())
    }

    /// Whether work that is queued now goes into a CUDA graph instead of running.
    ///
    /// # Errors
    /// If a GPU's driver refuses, as for the legacy default stream while another is being captured.
    pub fn is_capturing(&self) -> Result<bool> {
        self.gpu().map_or(Ok(false), GpuStream::is_capturing)
    }

    /// Has the stream's thread run `task` after all earlier work. Returns at once, unless 65,536
    /// tasks are waiting already.
    pub fn enqueue<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Pending<T> {
        self.try_enqueue(move || Ok(task()))
    }

    pub(crate) fn try_enqueue<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let outcome = Arc::new(Mutex::new(None));
        let slot = outcome.clone();
        let earlier = self.gpu.as_ref().map(|gpu| gpu.record(true).map_err(|_| gpu.clone()));
        let held = Held { earlier: Earlier(earlier), task };
        let submitted = self.queue.submit(Box::new(move || {
            let result = catch(|| held.run()).flatten();
            let failure = result.as_ref().err().cloned();
            *lock(&slot) = Some(result);
            failure.map_or(Ok(()), Err)
        }));
        let (number, position) = submitted.unwrap_or_else(|(number, error)| {
            *lock(&outcome) = Some(Err(error));
            (number, 0)
        });
        Pending { queue: self.queue.clone(), position, number, outcome }
    }

    /// Gives the stream's thread a task that waits for no GPU work. Its failure is kept for
    /// `synchronize`.
    pub(crate) fn submit(&self, task: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.queue.submit(Box::new(task)).map(drop).map_err(|(number, error)| {
            self.queue.forget_failure(number);
            error
        })
    }

    /// Drops `owner`, on the stream's thread, once all work submitted so far has ended.
    pub fn keep(&self, owner: impl Send + 'static) {
        self.enqueue(move || drop(owner));
    }

    /// Waits for all earlier work, then runs `task` on this thread, ahead of all later tasks.
    ///
    /// It holds the stream as a lock would, so threads that nest `run` on two streams must agree
    /// on an order.
    ///
    /// # Errors
    /// [`TaskPanicked`](crate::Error::TaskPanicked) if `task` panics, or if a GPU has failed.
    pub fn run<T>(&self, task: impl FnOnce() -> T) -> Result<T> {
        self.gpu().map_or(Ok(()), |gpu| gpu.synchronize())?;
        self.queue.run(task)
    }

    /// An event that happens when all work submitted so far has ended. On a GPU, that leaves out
    /// the tasks, which have [events of their own](Pending::event).
    ///
    /// # Errors
    /// If a GPU's driver refuses.
    pub fn record(&self) -> Result<Event> {
        Ok(Event(match self.gpu() {
            Some(gpu) => Point::Gpu(gpu.record(false)?),
            None => Point::Host(self.queue.clone(), self.queue.position()),
        }))
    }

    /// Holds back later work until `event` has happened, without blocking the caller. The event may
    /// be of any device; a GPU waits for the host's through a [`Counter`], whose rule applies.
    ///
    /// # Errors
    /// If a GPU's driver refuses, or no thread can be started.
    pub fn wait(&self, event: &Event) -> Result<()> {
        match (self.gpu(), &event.0) {
            (Some(gpu), Point::Gpu(event)) => gpu.wait(&**event),
            _ if event.is_completed() => Ok(()),
            (Some(_), Point::Host(..)) => {
                let (event, gate) = (event.clone(), Counter::for_stream(self)?);
                let opener = gate.clone();
                // Not our own thread, whose earlier tasks may wait for work behind the gate.
                Stream::host().submit(move || {
                    let outcome = event.synchronize();
                    opener.set(1);
                    outcome
                })?;
                self.wait_counter(&gate, 1)
            }
            (None, _) => {
                let event = event.clone();
                self.submit(move || event.synchronize())
            }
        }
    }

    /// Lets `queue` submit work here that uses the memory of other home streams. This stream first
    /// waits for them, and they then wait for it; the caller waits for nothing. A home that is
    /// this very stream costs nothing.
    ///
    /// # Errors
    /// As [`wait`](Self::wait).
    pub fn borrowing<'s, T>(
        &self,
        homes: impl IntoIterator<Item = &'s Stream>,
        queue: impl FnOnce() -> T,
    ) -> Result<T> {
        let mut join = Join { user: self, homes: Vec::new() };
        for home in homes {
            if home != self && !join.homes.contains(&home) {
                self.wait(&home.record()?)?;
                join.homes.push(home);
            }
        }
        let result = queue();
        join.finish().map(|()| result)
    }

    /// Blocks until all work submitted so far has ended.
    ///
    /// # Errors
    /// The oldest failure of that work, if neither [`Pending::wait`] nor an earlier call has
    /// reported it. The others are then forgotten. A GPU that has failed stays so.
    pub fn synchronize(&self) -> Result<()> {
        let gpu = self.gpu().map_or(Ok(()), |gpu| gpu.synchronize());
        gpu.and(self.queue.synchronize())
    }
}

/// A task, which is neither run nor dropped before the GPU is done with what it owns.
struct Held<F> {
    // Dropped first.
    earlier: Earlier,
    task: F,
}

impl<T, F: FnOnce() -> Result<T>> Held<F> {
    fn run(mut self) -> Result<T> {
        self.earlier.await_end()?;
        (self.task)()
    }
}

/// The GPU work before a task: up to an event, or if none could be had, all of the stream's.
struct Earlier(Option<Result<Arc<dyn GpuEvent>, Arc<dyn GpuStream>>>);

impl Earlier {
    fn await_end(&mut self) -> Result<()> {
        match self.0.take() {
            Some(Ok(event)) => event.synchronize(),
            Some(Err(stream)) => stream.synchronize(),
            None => Ok(()),
        }
    }
}

impl Drop for Earlier {
    fn drop(&mut self) {
        let _a_failed_device_has_stopped = self.await_end();
    }
}

/// Makes home streams wait for the stream that used their memory, even if its code panics.
struct Join<'b, 's> {
    user: &'b Stream,
    homes: Vec<&'s Stream>,
}

impl Join<'_, '_> {
    fn finish(&mut self) -> Result<()> {
        let homes = std::mem::take(&mut self.homes);
        if homes.is_empty() {
            return Ok(());
        }
        let end = self.user.record();
        let joined = end.and_then(|end| homes.iter().try_for_each(|home| home.wait(&end)));
        joined.or_else(|_| self.user.synchronize())
    }
}

impl Drop for Join<'_, '_> {
    fn drop(&mut self) {
        let _a_failed_device_has_stopped = self.finish();
    }
}

/// Whether the two are one stream, however each was obtained.
impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        let identity = |gpu: &dyn GpuStream| (gpu.device(), gpu.id());
        Arc::ptr_eq(&self.queue, &other.queue)
            || self.gpu().zip(other.gpu()).is_some_and(|(a, b)| identity(a) == identity(b))
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.device())
    }
}
