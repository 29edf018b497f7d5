//! A thread that is started only when there is something for it to do.

use std::sync::{Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};

use crate::health::{Health, mark_progress_thread};
use crate::{Cause, Error, lock};

#[derive(Debug, Default)]
pub(crate) struct ProgressThread {
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl ProgressThread {
    /// Starts the thread with what `body` makes, unless it has been started.
    #[inline]
    pub(crate) fn ensure<F: FnOnce() + Send + 'static>(
        &self,
        name: &str,
        body: impl FnOnce() -> F,
    ) -> Result<(), Error> {
        if self.thread.get().is_none() {
            let mut handle = lock(&self.handle);
            if self.thread.get().is_none() {
                let body = body();
                let spawned = thread::Builder::new().name(name.into()).spawn(move || {
                    mark_progress_thread();
                    body();
                });
                let spawned = spawned.map_err(Error::system("start a progress thread"))?;
                self.thread.get_or_init(|| spawned.thread().clone());
                *handle = Some(spawned);
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn unpark(&self) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }

    /// Waits for the thread, which must have been told to stop.
    pub(crate) fn join(&self) {
        self.unpark();
        let handle = lock(&self.handle).take();
        // A buffer or a task that the thread drops may hold the last reference to the group.
        if let Some(handle) = handle.filter(|handle| handle.thread().id() != thread::current().id())
        {
            let _panic_was_printed = handle.join();
        }
    }
}

/// Runs user code, such as a destructor or a waker, whose panic must not stop other operations.
pub(crate) fn contain(user_code: impl FnOnce()) {
    let _panic_was_printed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(user_code));
}

/// Fails the group if an operation is left half done, and then takes back its buffers.
///
/// It is forgotten once the operation has ended.
pub(crate) struct AbortOnPanic<'a, F: FnMut()>(pub(crate) &'a Health, pub(crate) F);

impl<F: FnMut()> Drop for AbortOnPanic<'_, F> {
    fn drop(&mut self) {
        self.0.blame_self(Cause::Aborted, "panicked during an operation");
        self.1();
    }
}
