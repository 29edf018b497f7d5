//! Sealed memory files and their mappings.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::protocol::{Bell, Counter, Signal};
use crate::sys::os;

/// A zeroed memory file of fixed length that can be handed to other ranks of this host.
///
/// It has no name, so nothing is left to clean up however its holders end.
#[derive(Clone, Debug)]
pub struct Segment {
    file: Arc<OwnedFd>,
    len: usize,
}

impl Segment {
    /// Creates a segment. Pages take memory only once touched.
    pub fn create(len: usize) -> io::Result<Self> {
        Ok(Self { file: Arc::new(os::create_sealed(len)?), len })
    }

    pub(crate) fn adopt(file: OwnedFd, len: usize) -> io::Result<Self> {
        os::check_sealed(file.as_fd(), len)?;
        Ok(Self { file: Arc::new(file), len })
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(super) fn map(&self, offset: usize, len: usize) -> io::Result<Mapping> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let message = format!("{len} bytes at {offset} exceed a segment of {}", self.len);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                READ_WRITE,
                MapFlags::SHARED,
                self.file(),
                offset as u64,
            )?
        };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Mapping { start, len })
    }
}

pub(super) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Debug)]
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and only hands out atomics and raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// The address of `len` bytes at `offset`, which must lie inside the mapping.
    #[inline]
    pub(super) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(super) fn signal(&self, offset: usize) -> &Signal {
        assert!(offset.is_multiple_of(8));
        // SAFETY: in bounds and aligned; the layouts use these bytes only as this atomic.
        unsafe { &*self.at(offset, 8).cast() }
    }

    #[inline]
    pub(super) fn counter(&self, offset: usize) -> &Counter {
        assert!(offset.is_multiple_of(8));
        // SAFETY: in bounds and aligned; the layouts use these bytes only as this atomic.
        unsafe { &*self.at(offset, 8).cast() }
    }

    #[inline]
    pub(super) fn bell(&self, offset: usize) -> &Bell {
        assert!(offset.is_multiple_of(4));
        // SAFETY: in bounds and aligned; the layouts use these bytes only as this atomic.
        unsafe { &*self.at(offset, 4).cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and every borrow of it has ended.
        let _cannot_fail = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
