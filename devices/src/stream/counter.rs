//! A number through which the host and streams wait for each other.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::{GpuStream, Word};
use crate::{DeviceId, Error, Result, Stream, lock};

/// A GPU's write wakes no one, so waiters look: this often at first, and that often at last.
const PAUSES: (Duration, Duration) = (Duration::from_micros(10), Duration::from_micros(500));

/// A number in host memory that the host and streams both set and wait for. It starts at 0, and
/// clones share it. The host's calls never enter a GPU's driver.
///
/// It wraps around: it has *reached* a value if it is at most `i32::MAX` past it. What was written
/// before it was set is visible to whoever sees it reach that value.
///
/// A GPU's scheduler does not know of these waits, and may put several streams into one queue. What
/// a GPU stream waits for must therefore not depend on GPU work that is submitted later.
#[derive(Clone)]
pub struct Counter(Arc<Shared>);

struct Shared {
    word: Word,
    is_pinned: bool,
    /// The GPU streams that may still use the word.
    users: Mutex<Vec<Stream>>,
}

impl Counter {
    pub(crate) fn for_stream(stream: &Stream) -> Result<Counter> {
        let word = match stream.gpu() {
            Some(gpu) => gpu.pinned_word()?,
            None => Arc::new(Box::new(AtomicU32::new(0))),
        };
        let is_pinned = stream.gpu().is_some();
        Ok(Self(Arc::new(Shared { word, is_pinned, users: Mutex::default() })))
    }

    /// Its value.
    pub fn get(&self) -> u32 {
        self.0.word.load(Ordering::Acquire)
    }

    /// Changes its value at once.
    pub fn set(&self, value: u32) {
        self.0.word.store(value, Ordering::Release);
    }

    /// Changes its value to `new` if it is still `current`, and says whether it was.
    pub fn replace(&self, current: u32, new: u32) -> bool {
        self.0.word.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// Whether it has reached `value`.
    pub fn has_reached(&self, value: u32) -> bool {
        self.get().wrapping_sub(value).cast_signed() >= 0
    }

    /// Blocks until it has reached `value`. False if `timeout` passes first.
    pub fn wait(&self, value: u32, timeout: Duration) -> bool {
        let (start, mut pause) = (Instant::now(), PAUSES.0);
        while !self.has_reached(value) {
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return false };
            thread::sleep(pause.min(left));
            pause = (pause * 2).min(PAUSES.1);
        }
        true
    }

    /// The address, which stays valid for all work that `stream` gets while the counter lives.
    fn address_for(&self, stream: &Stream, gpu: &dyn GpuStream) -> Result<*mut u32> {
        if !self.0.is_pinned {
            return Err(Error::WrongDevice { expected: gpu.device(), actual: DeviceId::Cpu });
        }
        let mut users = lock(&self.0.users);
        if !users.contains(stream) {
            users.push(stream.clone());
        }
        Ok(self.0.word.as_ptr())
    }
}

impl Stream {
    /// Sets `counter` after all earlier work, without blocking the caller.
    ///
    /// # Errors
    /// [`Error::WrongDevice`] if this is a GPU's stream and the counter was made for the CPU.
    pub fn set_counter(&self, counter: &Counter, value: u32) -> Result<()> {
        if let Some(gpu) = self.gpu() {
            // SAFETY: pinned memory that outlives the work, and is only accessed atomically.
            return unsafe { gpu.write_word(counter.address_for(self, gpu)?, value) };
        }
        let counter = counter.clone();
        self.submit(move || {
            counter.set(value);
            Ok(())
        })
    }

    /// Holds back later work until `counter` has reached `value`, without blocking the caller.
    ///
    /// # Errors
    /// As [`set_counter`](Self::set_counter).
    pub fn wait_counter(&self, counter: &Counter, value: u32) -> Result<()> {
        if let Some(gpu) = self.gpu() {
            // SAFETY: as in `set_counter`.
            return unsafe { gpu.await_word(counter.address_for(self, gpu)?, value) };
        }
        let counter = counter.clone();
        self.submit(move || {
            counter.wait(value, Duration::MAX);
            Ok(())
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let users = std::mem::take(&mut *lock(&self.users));
        users.iter().for_each(|stream| stream.keep(self.word.clone()));
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Counter({})", self.get())
    }
}
