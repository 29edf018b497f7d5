//! Borrowed elements that only a stream's work may touch.

use std::marker::PhantomData;

use crate::{DType, Stream};

/// A borrow of contiguous elements whose contents a stream orders, as a GPU's are.
///
/// They are as the stream's queued work leaves them. Work elsewhere must wait for that, and when the
/// borrow ends it must have ended too, or the stream must be waiting for it.
#[derive(Debug)]
pub struct StreamView<'a> {
    stream: &'a Stream,
    start: *mut u8,
    len: usize,
    dtype: DType,
    is_writable: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> StreamView<'a> {
    pub(crate) fn new(stream: &'a Stream, start: *mut u8, len: usize, dtype: DType) -> Self {
        Self { stream, start, len, dtype, is_writable: false, borrow: PhantomData }
    }

    /// For the maker of an exclusive borrow.
    pub(crate) fn writable(self) -> Self {
        Self { is_writable: true, ..self }
    }

    /// The stream that orders the elements.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first element's address on the stream's device.
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }

    /// The same for writing, if the borrow is exclusive.
    pub fn as_mut_ptr(&mut self) -> Option<*mut u8> {
        self.is_writable.then_some(self.start)
    }
}
