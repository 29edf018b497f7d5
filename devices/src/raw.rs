//! Memory that someone else owns, for bindings to other languages.

use std::{ptr, slice};

use crate::view::Unusable;
use crate::{Buffer, BufferMut, DType, Dynamic, Result, Stream, StreamView, View, ViewMut};

/// A pointer, a length and a dtype. Dropping it frees nothing.
#[derive(Debug)]
pub struct RawBuffer {
    start: *mut u8,
    bytes: usize,
    dtype: DType,
    stream: Option<Stream>,
}

// SAFETY: the caller of `new` promises that the memory may be used from any thread.
unsafe impl Send for RawBuffer {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for RawBuffer {}

impl RawBuffer {
    /// Wraps the `len` elements at `ptr`, which need not be aligned. With a `len` of 0, any
    /// pointer will do, null included.
    ///
    /// # Safety
    /// Whenever the buffer is in use, on any thread:
    /// - `ptr` points to `len * dtype.size()` initialised bytes within one allocation;
    /// - nothing else writes them while a view is alive;
    /// - if [`view_mut`](BufferMut::view_mut) is called, they are writable, and nothing else reads
    ///   them while that view is alive. That rules out an overlapping `RawBuffer` in the same
    ///   operation.
    ///
    /// An asynchronous operation uses its buffers until it ends, even if its handle is dropped.
    #[inline]
    pub unsafe fn new(ptr: *mut u8, len: usize, dtype: DType) -> Self {
        let start = if len == 0 { ptr::dangling_mut() } else { ptr };
        Self { start, bytes: len * dtype.size(), dtype, stream: None }
    }

    /// Wraps `len` elements on the device of `stream`, which orders their contents. That may be the
    /// CPU's stream too.
    ///
    /// # Safety
    /// As for [`new`](Self::new), except that `ptr` is aligned for `dtype`, and that a use counts in
    /// the order of `stream`. It begins after the work that is queued there at that moment, and lasts
    /// until the end of the work that is queued there when the buffer is given back.
    pub unsafe fn on(stream: Stream, ptr: *mut u8, len: usize, dtype: DType) -> Self {
        // SAFETY: with a stream it gives no view of the memory.
        Self { stream: Some(stream), ..unsafe { Self::new(ptr, len, dtype) } }
    }

    #[inline]
    fn unusable(&self) -> Option<Unusable> {
        let len = self.dtype.count(self.bytes);
        self.stream.is_some().then_some(Unusable { len, reason: Unusable::ON_A_STREAM })
    }
}

impl Buffer for RawBuffer {
    type Element = Dynamic;

    #[inline]
    fn view(&self) -> View<'_> {
        if let Some(why) = self.unusable() {
            return View::unusable(why, self.dtype);
        }
        // SAFETY: the contract of `new`; an empty buffer's pointer was made non-null there.
        View::new(unsafe { slice::from_raw_parts(self.start, self.bytes) }, self.dtype)
    }

    #[inline]
    fn on_stream(&self) -> Option<Result<StreamView<'_>>> {
        let (stream, dtype) = (self.stream.as_ref()?, self.dtype);
        Some(Ok(StreamView::new(stream, self.start, dtype.count(self.bytes), dtype)))
    }
}

impl BufferMut for RawBuffer {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        if let Some(why) = self.unusable() {
            return ViewMut::unusable(why, self.dtype);
        }
        // SAFETY: as in `view`, and the contract of `new` makes this borrow exclusive.
        ViewMut::new(unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }, self.dtype)
    }

    #[inline]
    fn on_stream_mut(&mut self) -> Option<Result<StreamView<'_>>> {
        Self::on_stream(self).map(|view| view.map(StreamView::writable))
    }
}
