//! The handle of an asynchronous operation.

mod failed;
mod slot;

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub use failed::Failed;
use rankwise_devices::Stream;
use rankwise_transport::mesh::Birth;
pub(crate) use slot::{Driver, OnDevice, Precede, Slot, Stage};

use crate::health::{Health, UnseenError, Wait};
use crate::progress::AbortOnPanic;
use crate::{Error, lock};

/// What a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender's rank in the group.
    pub source: usize,
    /// How many elements at the start of the buffer hold the message.
    pub len: usize,
}

/// An operation under way, which yields `T`, or on failure gives back its buffers `B`.
///
/// It advances whether or not anyone waits. Dropping or forgetting the handle does not cancel it,
/// since peers depend on this rank's part; the group then drops the buffers when it is done.
/// An error that nobody has asked for comes from [`close`](crate::ProcessGroup::close).
///
/// So the operation must own its buffers. Neither a borrow nor a second use gets past the compiler:
///
/// ```compile_fail,E0597
/// # let group = rankwise_collectives::ProcessGroup::from_env().unwrap();
/// let mut data = vec![0f32; 4];
/// std::mem::forget(group.start_broadcast(&mut data[..], 0));
/// ```
///
/// ```compile_fail,E0597
/// # let group = rankwise_collectives::ProcessGroup::from_env().unwrap();
/// let shared = group.shared_buffer::<f32>(4).unwrap();
/// std::mem::forget(group.start_send(&shared[..2], 0, 0));
/// ```
///
/// ```compile_fail,E0382
/// # let group = rankwise_collectives::ProcessGroup::from_env().unwrap();
/// let mut data = vec![0f32; 4];
/// let work = group.start_recv(data, 0, 0);
/// data[0] = 1.0;
/// ```
///
/// Take the buffer back instead:
///
/// ```
/// # let group = rankwise_collectives::ProcessGroup::from_env().unwrap();
/// let work = group.start_broadcast(vec![0f32; 4], 0);
/// let mut data = work.wait().unwrap();
/// data[0] = 1.0;
/// ```
#[must_use = "the buffers are lost, and an error shows only at the end, unless the work is waited for"]
pub struct Work<T, B = T> {
    slot: Arc<Slot<T, B>>,
    driver: Weak<dyn Driver>,
    birth: Birth,
    /// Present if streams can be made to wait for the operation.
    device: Option<Arc<dyn OnDevice<T>>>,
}

impl<T, B> Work<T, B> {
    pub(crate) fn new(slot: Arc<Slot<T, B>>, driver: Weak<dyn Driver>) -> Self {
        Self { slot, driver, birth: Birth::now(), device: None }
    }

    /// Work that has failed already.
    #[cold]
    pub(crate) fn failed(error: Error, buffers: B, driver: Arc<dyn Driver>) -> Self {
        let slot = Slot::new();
        slot.fail(error, buffers, driver.health());
        Self::new(slot, Arc::downgrade(&driver))
    }

    pub(crate) fn on_device(self, device: Arc<dyn OnDevice<T>>) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Waits on behalf of a caller whose borrowed buffers the operation uses, even in a panic.
    pub(crate) fn outlast(self, health: &Health) -> Result<T, Error> {
        let on_panic = AbortOnPanic(health, || self.slot.wait(Duration::MAX));
        self.wait_completed(None);
        std::mem::forget(on_panic);
        Ok(self.take()?)
    }

    fn is_done(&self) -> bool {
        self.slot.stage.is_done() || self.birth.is_inherited()
    }

    fn take(&self) -> Result<T, Failed<B>> {
        if self.birth.is_inherited() {
            return Err(Failed { error: Error::Forked, buffer: None });
        }
        lock(&self.slot.contents)
            .show()
            .take()
            .unwrap_or(Err(Failed { error: Error::Closed, buffer: None }))
    }

    /// Whether the operation has ended, well or badly, so that [`wait`](Self::wait) will not block.
    pub fn is_completed(&self) -> bool {
        if !self.is_done()
            && let Some(driver) = self.driver.upgrade()
        {
            driver.hurry();
        }
        self.is_done()
    }

    /// Wakes `waker` once the operation has ended, which may be now. It replaces an earlier one.
    ///
    /// That may happen on the group's own thread, so waking must not block.
    pub fn wake_when_completed(&self, waker: &Waker) {
        if !self.is_completed() {
            let mut contents = lock(&self.slot.contents);
            if !self.slot.stage.is_done() {
                let earlier = contents.waker.replace(waker.clone());
                drop(contents);
                return drop(earlier);
            }
        }
        waker.wake_by_ref();
    }

    /// The error, if the operation has ended with one.
    pub fn error(&self) -> Option<Error> {
        if self.birth.is_inherited() {
            return Some(Error::Forked);
        }
        Some(lock(&self.slot.contents).show().as_ref()?.as_ref().err()?.error.clone())
    }

    /// Like [`error`](Self::error), for a binding that looks before its program does. A failure of
    /// the group does not count as seen until [`ProcessGroup::error`](crate::ProcessGroup::error) gives it.
    pub fn peek_error(&self) -> Option<Error> {
        let peek =
            || Some(lock(&self.slot.contents).outcome.as_ref()?.as_ref().err()?.error.clone());
        let error = if self.birth.is_inherited() { Error::Forked } else { peek()? };
        if error.failure().is_some() { Some(error) } else { self.error() }
    }

    /// Drops the handle, and says that it does no harm if this operation is refused.
    ///
    /// A failure of the whole group still has to be seen.
    pub fn dismiss(self) {
        if !self.birth.is_inherited() {
            let mut contents = lock(&self.slot.contents);
            contents.is_dismissed = true;
            let refusal = contents.unseen.take_if(|it| matches!(it, UnseenError::Refusal { .. }));
            refusal.into_iter().for_each(UnseenError::mark_seen);
        }
    }

    /// Waits for the operation, running it on this thread if it has not started. On a device it has
    /// ended there too.
    pub fn wait(self) -> Result<T, Failed<B>> {
        self.wait_completed(None);
        self.take()
    }

    /// Waits up to `limit`. If that passes first, nothing fails, and the work comes back as `Err`.
    pub fn wait_timeout(self, limit: Duration) -> Result<Result<T, Failed<B>>, Self> {
        if self.wait_completed(Some(limit)) { Ok(self.take()) } else { Err(self) }
    }

    /// Makes the streams of the operation's buffers wait for it, and hands the buffers back without
    /// waiting on the host. What is queued for them from now on sees the result.
    ///
    /// The [`Work`] that comes with them tells how the operation ends. If it fails, the streams go
    /// on with unspecified outputs, as CUDA can't hold them back. Until the program has been shown
    /// that failure, its calls fail on every group, and on a GPU its exit status becomes 1. So wait
    /// for that `Work`, or make a blocking call, before a result leaves the process.
    ///
    /// The host does wait in some cases. This is [`wait`](Self::wait) for host buffers and for a
    /// receive, and for a send while the group's sends hold over 256 MiB of host memory. And the
    /// first collective that NCCL could carry waits until all ranks have made the call.
    ///
    /// A waiting stream may hold up whatever is queued on its GPU later. So ranks that use this
    /// must start their device operations in one order, across groups, and ranks that share a GPU
    /// must be processes.
    pub fn synchronize(self) -> Result<(T, Work<()>), Failed<B>> {
        let early = self.device.as_ref().filter(|it| !self.is_done() && it.precede(None));
        let driver = self.driver.clone();
        let (value, rest) = match early.and_then(|it| it.hand_back()) {
            Some(early) => early,
            None => {
                let (value, rest) = (self.wait()?, Slot::new());
                rest.fill(());
                (value, rest)
            }
        };
        Ok((value, Work::new(rest, driver)))
    }

    /// Makes `stream` wait for the operation, as [`synchronize`](Self::synchronize) does for the
    /// buffers' own. This is for bindings, whose buffers are in their callers' hands all along.
    ///
    /// # Errors
    ///
    /// The operation's, if it is known by now, as [`peek_error`](Self::peek_error) gives it.
    pub fn synchronize_stream(&self, stream: &Stream) -> Result<(), Error> {
        let early = self.device.as_ref().filter(|it| !self.is_done() || it.is_captured());
        if early.is_none_or(|it| !it.precede(Some(stream))) {
            self.wait_completed(None);
        }
        self.peek_error().map_or(Ok(()), Err)
    }

    /// Waits as [`wait`](Self::wait) does, or with a limit as [`wait_timeout`](Self::wait_timeout)
    /// does, and says whether the operation has ended. Several threads may do this at once.
    pub fn wait_completed(&self, limit: Option<Duration>) -> bool {
        if self.is_done() {
            return true;
        }
        let driver = self.driver.upgrade();
        match (&driver, limit) {
            (Some(driver), None) => driver.help(&self.slot.stage),
            (Some(driver), Some(_)) => driver.hurry(),
            (None, _) => {}
        }
        if self.is_done() {
            return true;
        }
        let (health, start) = (driver.map(|driver| driver.health().clone()), Instant::now());
        let slice = health.as_ref().map_or(Duration::MAX, |health| health.longest_sleep());
        let _blocked = health.as_deref().map(Wait::blocked);
        loop {
            let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(start.elapsed()));
            self.slot.wait(left.min(slice));
            if self.is_done() || left <= slice && limit.is_some() {
                return self.is_done();
            }
            health.iter().for_each(|health| _ = health.check_interrupt());
        }
    }
}

impl<B> Work<(B, Received), B> {
    /// The source and length of the message, once it has been received.
    pub fn received(&self) -> Option<Received> {
        let contents = (!self.birth.is_inherited()).then(|| lock(&self.slot.contents))?;
        Some(contents.outcome.as_ref()?.as_ref().ok()?.1)
    }
}

impl<T, B> Future for Work<T, B> {
    type Output = Result<T, Failed<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.is_completed() {
            self.wake_when_completed(context.waker());
        }
        if self.is_done() { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}

impl<T, B> fmt::Debug for Work<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("completed", &self.is_done()).finish_non_exhaustive()
    }
}
