//! A buffer that the mailbox holds, in which any thread that drives it may read or write.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::Duration;
use std::{fmt, slice};

use rankwise_devices::{Buffer, BufferMut, DType, RawBuffer, View, ViewMut};

use crate::health::Health;
use crate::{Call, Error, Received};

/// A send's is meaningless if it is `Ok`.
pub(super) type Outcome = Result<Received, Error>;

/// Gives an asynchronous operation its outcome.
pub(super) type Finish = Box<dyn FnOnce(Outcome, &Health) + Send>;

pub(super) struct Payload {
    start: *mut u8,
    bytes: usize,
    writable: bool,
    pub(super) dtype: DType,
    pub(super) call: Call,
    /// When the operation began, if it is being traced.
    pub(super) began: Option<Duration>,
    /// Owns the memory, unless it is a blocking caller's.
    owner: Option<Finish>,
}

// SAFETY: the memory is plain elements, reached only through this value.
unsafe impl Send for Payload {}

/// A box that may be moved while its contents are borrowed.
struct Pinned<B>(NonNull<B>);

// SAFETY: it owns a `B`.
unsafe impl<B: Send> Send for Pinned<B> {}

impl<B> Pinned<B> {
    fn into_inner(self) -> B {
        // SAFETY: the pointer is from a box, and `self` is not dropped.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Pinned<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer is from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Payload {
    /// # Safety
    ///
    /// The payload must be dropped before the view's borrow ends.
    pub(super) unsafe fn reading(view: View<'_>, call: Call) -> Self {
        let (dtype, bytes) = (view.dtype(), view.bytes());
        let (start, call) = (bytes.as_ptr().cast_mut(), call.of(dtype, view.len()));
        Self { start, bytes: bytes.len(), writable: false, dtype, call, began: None, owner: None }
    }

    /// # Safety
    ///
    /// The payload must be dropped before the view's borrow ends.
    pub(super) unsafe fn writing(mut view: ViewMut<'_>, call: Call) -> Self {
        let (dtype, call) = (view.dtype(), call.of(view.dtype(), view.len()));
        let (start, bytes) = view.write(|bytes| (bytes.as_mut_ptr(), bytes.len()));
        Self { start, bytes, writable: true, dtype, call, began: None, owner: None }
    }

    pub(super) fn owning<B: Buffer + Send + 'static>(
        buffer: B,
        call: Call,
        finish: impl FnOnce(B, Outcome, &Health) + Send + 'static,
    ) -> Self {
        // SAFETY: `pin` keeps the buffer in place and untouched until the payload has been dropped.
        Self::pin(buffer, finish, |buffer| unsafe { Self::reading(B::view(buffer), call) })
    }

    pub(super) fn owning_mut<B: BufferMut + Send + 'static>(
        buffer: B,
        call: Call,
        finish: impl FnOnce(B, Outcome, &Health) + Send + 'static,
    ) -> Self {
        // SAFETY: as in `owning`.
        Self::pin(buffer, finish, |buffer| unsafe { Self::writing(B::view_mut(buffer), call) })
    }

    fn pin<B: Send + 'static>(
        buffer: B,
        finish: impl FnOnce(B, Outcome, &Health) + Send + 'static,
        view: impl FnOnce(&mut B) -> Self,
    ) -> Self {
        let mut pinned = Pinned(NonNull::from(Box::leak(Box::new(buffer))));
        // SAFETY: the only reference to a live box.
        let mut payload = view(unsafe { pinned.0.as_mut() });
        payload.owner =
            Some(Box::new(move |outcome, health| finish(pinned.into_inner(), outcome, health)));
        payload
    }

    /// Lets go of the payload.
    pub(super) fn into_owner(mut self) -> Option<Finish> {
        self.owner.take()
    }
}

impl AsRef<[u8]> for Payload {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the memory outlives the payload, and nobody else writes it meanwhile.
        unsafe { slice::from_raw_parts(self.start, self.bytes) }
    }
}

impl AsMut<[u8]> for Payload {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.writable);
        // SAFETY: the memory outlives the payload, and came from an exclusive borrow.
        unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for Payload {
    #[inline]
    fn drop(&mut self) {
        if self.writable && self.dtype == DType::Bool {
            // SAFETY: as in `as_mut`. Writing through a view makes valid bools of what a peer sent.
            unsafe { RawBuffer::new(self.start, self.bytes, self.dtype) }.view_mut().write(|_| ());
        }
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.call.fmt(f)
    }
}
