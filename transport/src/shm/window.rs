//! A buffer for each rank of a host, with every buffer in reach of every rank.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::mm::{self, MapFlags};

use super::layout::ALIGNMENT;
use super::mapping::{Mapping, READ_WRITE, Segment};

const SMALLEST_PAGE: usize = 4096;

/// One rank's view of the buffers.
///
/// The rank's own buffer is mapped a second time for its user, so that it can be cut off from
/// peers without moving.
#[derive(Debug)]
pub struct Window {
    segment: Segment,
    everyone: Mapping,
    own: Mapping,
    own_offset: usize,
    stride: usize,
    detached: AtomicBool,
}

impl Window {
    /// The size of a segment that holds `len` bytes for each of `ranks` ranks, if it has one.
    pub fn segment_len(ranks: usize, len: usize) -> Option<usize> {
        len.max(1).checked_next_multiple_of(ALIGNMENT)?.checked_mul(ranks)
    }

    /// Maps a segment of [`Window::segment_len`] bytes.
    pub fn attach(segment: Segment, rank: usize, ranks: usize, len: usize) -> io::Result<Self> {
        let total = Self::segment_len(ranks, len).filter(|_| rank < ranks);
        let total = total.ok_or(io::ErrorKind::InvalidInput)?;
        let stride = total / ranks;
        let (everyone, own) = (segment.map(0, total)?, segment.map(rank * stride, stride)?);
        let detached = AtomicBool::new(false);
        Ok(Self { segment, everyone, own, own_offset: rank * stride, stride, detached })
    }

    /// Where this rank's user finds its buffer.
    #[inline]
    pub fn own(&self) -> *mut u8 {
        self.own.at(0, self.stride)
    }

    /// Where in this rank's buffer `bytes` starts, if all of it lies there.
    #[inline]
    pub fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        let offset = bytes.as_ptr().addr().checked_sub(self.own().addr())?;
        (offset <= self.stride && bytes.len() <= self.stride - offset).then_some(offset)
    }

    /// The address of `len` bytes at `offset` in the buffer of `rank`, if they lie inside it.
    #[inline]
    pub fn peer(&self, rank: usize, offset: usize, len: usize) -> Option<*mut u8> {
        (offset <= self.stride && len <= self.stride - offset)
            .then(|| self.everyone.at(rank * self.stride + offset, len))
    }

    /// Cuts this rank's buffer off from its peers for good, keeping its address and contents.
    ///
    /// Afterwards peers do not see what this rank writes, and this rank does not see what they
    /// write to `exposed`. Other threads may use the rest of the buffer meanwhile.
    ///
    /// # Safety
    ///
    /// The caller must have exclusive use of the bytes `exposed` of this rank's buffer.
    pub unsafe fn detach(&self, exposed: Range<usize>) -> io::Result<()> {
        if !self.detached.load(Ordering::Acquire) {
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            let (file, offset) = (self.segment.file(), self.own_offset as u64);
            // SAFETY: this atomically replaces our own mapping by one with the same contents.
            unsafe { mm::mmap(self.own().cast(), self.stride, READ_WRITE, flags, file, offset)? };
            self.detached.store(true, Ordering::Release);
        }
        // A private page follows the file until its first write.
        let last = exposed.clone().next_back();
        for offset in exposed.step_by(SMALLEST_PAGE).chain(last) {
            let byte = self.own.at(offset, 1);
            // SAFETY: in bounds, and the caller has exclusive use of it.
            unsafe { byte.write_volatile(byte.read_volatile()) };
        }
        Ok(())
    }
}
