//! Lets peers read or write a rank's part of a shared buffer where it lies.
//!
//! A first round exchanges *places*, and so exposes the bytes; a last one ends that. A rank that fails
//! in between cannot know that a frozen peer will not wake and carry on, so it detaches its buffer
//! before it returns. The old pages then never change under that peer either.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Weak};

use rankwise_transport::shm::Window;

use crate::carrier::Context;
use crate::{Cause, Error};

/// Below this, the last round costs more than the copies that it saves.
pub(super) const MIN_BYTES: usize = 4 << 10;
/// A place is a buffer's serial number above an offset of this many bits.
const OFFSET_BITS: u32 = 40;

/// Whether a buffer's places can be expressed.
pub(crate) fn has_places(serial: u64, len: usize) -> bool {
    serial >> (u64::BITS - OFFSET_BITS) == 0 && (len as u64) >> OFFSET_BITS == 0
}

/// The group's shared buffers that may still be alive, by serial number.
#[derive(Debug, Default)]
pub(crate) struct Windows(Vec<(u64, Weak<Window>)>);

impl Windows {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn add(&mut self, serial: u64, window: &Arc<Window>) {
        self.0.retain(|(_, window)| window.strong_count() > 0);
        self.0.push((serial, Arc::downgrade(window)));
    }

    /// `None` unless `bytes` lies in a shared buffer.
    ///
    /// # Safety
    /// If `peers_write`, the caller has exclusive use of `bytes` for as long as the result lives.
    pub(super) unsafe fn expose(&self, bytes: &[u8], peers_write: bool) -> Option<Exposure> {
        self.0.iter().find_map(|(serial, window)| {
            let window = window.upgrade()?;
            let offset = window.offset_of(bytes)?;
            let written = offset..offset + if peers_write { bytes.len() } else { 0 };
            let place = serial << OFFSET_BITS | offset as u64;
            Some(Exposure { window, place, written: Some(written) })
        })
    }
}

/// Dropping it before its [`end`](Self::end) cuts the buffer off from its peers.
pub(super) struct Exposure {
    window: Arc<Window>,
    /// Never 0.
    pub(super) place: u64,
    /// What peers may write, until the end.
    written: Option<Range<usize>>,
}

impl Exposure {
    /// Whether another rank's place is in the same shared buffer.
    #[inline]
    pub(super) fn is_beside(&self, place: u64) -> bool {
        (place ^ self.place) >> OFFSET_BITS == 0
    }

    /// The address of `bytes` of what `rank` has exposed at `place`.
    #[inline]
    pub(super) fn locate(
        &self,
        context: &Context<'_>,
        (rank, place): (usize, u64),
        bytes: Range<usize>,
    ) -> Result<*mut u8, Error> {
        let offset = (place & ((1 << OFFSET_BITS) - 1)) as usize;
        let address = self.window.peer(rank, offset + bytes.start, bytes.len());
        let told = "was told of data outside a shared buffer";
        address.ok_or_else(|| context.fail(Cause::Aborted, told))
    }

    /// Says that no peer will touch the bytes any more.
    #[inline]
    pub(super) fn end(mut self) {
        self.written = None;
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        // SAFETY: as the caller of `expose` promised.
        if let Some(Err(error)) = self.written.take().map(|it| unsafe { self.window.detach(it) }) {
            // Returning would let a peer write to memory that safe code believes to be its own.
            eprintln!("rankwise: cannot detach a shared buffer from a failed group: {error}");
            std::process::abort();
        }
    }
}
