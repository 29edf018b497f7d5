//! A stream's context, made current on this thread.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::marker::PhantomData;

use super::card::{Card, Entered};
use crate::stream::GpuStream;
use crate::{Error, Result, Stream};

/// What lets other CUDA code queue work on a [`Stream`]: while it lives, the card's primary context
/// is current on this thread. Drop several in the reverse order of their making.
pub struct Current<'a> {
    card: &'static Card,
    stream: *mut c_void,
    pub(super) stream_id: u64,
    _entered: Entered,
    borrow: PhantomData<&'a Stream>,
}

impl<'a> Current<'a> {
    /// Makes the stream's context current.
    ///
    /// # Errors
    /// [`Error::DeviceUnavailable`] if it is the CPU's stream, or a parent process's.
    pub fn of(stream: &'a Stream) -> Result<Self> {
        let card = Card::get(stream.device())?;
        Self::on(card, stream.gpu().ok_or(Error::NoStream { device: card.id() })?)
    }

    pub(super) fn on(card: &'static Card, gpu: &'a dyn GpuStream) -> Result<Self> {
        let (stream, stream_id) = (gpu.handle(), gpu.id());
        Ok(Self { card, stream, stream_id, _entered: card.enter()?, borrow: PhantomData })
    }

    /// The `CUstream`, which is also a `cudaStream_t`. It is valid as long as the [`Stream`].
    pub fn stream(&self) -> *mut c_void {
        self.stream
    }

    /// The stream's GPU.
    pub fn card(&self) -> &'static Card {
        self.card
    }

    /// Makes a library's `call`. If its code is `out_of_memory`, makes it again once the card's
    /// cache, which may hold all free memory, has been emptied.
    pub fn making_room(&self, out_of_memory: c_int, mut call: impl FnMut() -> c_int) -> c_int {
        let code = call();
        if code != out_of_memory {
            return code;
        }
        self.card.empty_cache();
        call()
    }
}

impl fmt::Debug for Current<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Current({:p} on {})", self.stream, self.card.id())
    }
}
