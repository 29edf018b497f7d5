//! A meeting place where all ranks of a host show each other data.
//!
//! Ranks go through *meetings* in lockstep. Each fills its outbox, publishes it with a stamp, waits
//! for everyone else, and may then read all outboxes. A rank has two outboxes, used in turn: whoever
//! publishes meeting `n + 1` has finished reading meeting `n`, so no closing barrier is needed.
#![allow(unsafe_code)]

use std::io;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use super::mapping::{Mapping, Segment};
use super::protocol::Bell;
use crate::sys::os;

/// The words that a rank publishes along with its outbox.
pub type Stamp = [u64; 5];

// An outbox starts with one cache line: signal, stamp, then room for a tiny payload.
const STAMP: usize = 8;
const TINY: usize = STAMP + size_of::<Stamp>();
const PAYLOAD: usize = 128;
const FIRST_OUTBOX: usize = 4096;

/// One rank's place in the arena.
#[derive(Debug)]
pub struct Arena {
    mapping: Arc<Mapping>,
    rank: usize,
    ranks: usize,
    capacity: usize,
    meeting: u64,
    /// The ranks below this one are known to have reached the meeting.
    present: usize,
}

/// Interrupts [`Arena::sleep`] from another thread.
#[derive(Debug)]
pub struct ArenaWaker(Arc<Mapping>);

/// Every rank's outbox of the last meeting.
#[derive(Clone, Copy, Debug)]
pub struct Inboxes<'a>(&'a Arena);

impl Arena {
    /// The size of a segment for `ranks` ranks whose outboxes hold `capacity` bytes.
    pub fn segment_len(ranks: usize, capacity: usize) -> usize {
        stride(capacity).saturating_mul(ranks).saturating_mul(2).saturating_add(FIRST_OUTBOX)
    }

    /// Takes a place in a fresh segment.
    ///
    /// # Safety
    ///
    /// Everyone who holds the segment must use it only through this function, with the same `ranks`
    /// and `capacity`, and each with a different `rank`.
    pub unsafe fn attach(
        segment: &Segment,
        rank: usize,
        ranks: usize,
        capacity: usize,
    ) -> io::Result<Self> {
        let mapping = Arc::new(segment.map(0, Self::segment_len(ranks, capacity))?);
        Ok(Self { mapping, rank, ranks, capacity, meeting: 0, present: ranks })
    }

    /// The most bytes that an outbox holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// A handle for interrupting this rank's sleep.
    pub fn waker(&self) -> ArenaWaker {
        ArenaWaker(self.mapping.clone())
    }

    #[inline]
    fn outbox_offset(&self, rank: usize, meeting: u64) -> usize {
        FIRST_OUTBOX + (2 * rank + (meeting & 1) as usize) * stride(self.capacity)
    }

    #[inline]
    fn payload(&self, rank: usize, meeting: u64, len: usize) -> *mut u8 {
        assert!(len <= self.capacity);
        let within = if len <= 64 - TINY { TINY } else { PAYLOAD };
        self.mapping.at(self.outbox_offset(rank, meeting) + within, len)
    }

    /// The last meeting's outboxes, and `len` bytes of this rank's outbox for the next.
    ///
    /// # Panics
    ///
    /// If the last meeting is not complete, or `len` exceeds the capacity.
    #[inline]
    pub fn boxes(&mut self, len: usize) -> (Inboxes<'_>, &mut [u8]) {
        assert!(self.present == self.ranks);
        let start = self.payload(self.rank, self.meeting + 1, len);
        // SAFETY: all ranks have published the last meeting, so none still reads this outbox, and
        // none will before `publish`, which needs this borrow to have ended.
        (Inboxes(self), unsafe { slice::from_raw_parts_mut(start, len) })
    }

    /// Enters the next meeting.
    ///
    /// # Panics
    ///
    /// If the last meeting is not complete.
    #[inline]
    pub fn publish(&mut self, stamp: &Stamp) {
        assert!(self.present == self.ranks);
        self.meeting += 1;
        self.present = 0;
        let outbox = self.outbox_offset(self.rank, self.meeting);
        // SAFETY: aligned and in bounds, and nobody reads it, as in `boxes`.
        unsafe {
            self.mapping.at(outbox + STAMP, size_of::<Stamp>()).cast::<Stamp>().write(*stamp)
        };
        self.mapping.signal(outbox).publish(self.meeting);
    }

    /// Whether `rank` has entered the current meeting.
    #[inline]
    pub fn has_arrived(&self, rank: usize) -> bool {
        rank == self.rank
            || self.mapping.signal(self.outbox_offset(rank, self.meeting)).read() == self.meeting
    }

    #[inline]
    fn all_present(&mut self) -> bool {
        while self.present < self.ranks && self.has_arrived(self.present) {
            self.present += 1;
        }
        self.present == self.ranks
    }

    /// Whether everyone has entered the meeting. The first rank to see that wakes the sleepers.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let complete = self.all_present();
        if complete {
            wake(bell(&self.mapping, self.meeting));
        }
        complete
    }

    /// Sleeps until the meeting is complete, a waker is used, or `limit` passes.
    ///
    /// `interrupted` is asked last, so what is set before a waker is used is never slept through.
    pub fn sleep(&mut self, limit: Duration, interrupted: impl FnOnce() -> bool) {
        let value = bell(&self.mapping, self.meeting).listen();
        if !self.all_present() && !interrupted() {
            os::futex_wait(&bell(&self.mapping, self.meeting).0, value, limit);
        }
    }
}

impl<'a> Inboxes<'a> {
    /// What `rank` published with its outbox.
    #[inline]
    pub fn stamp(self, rank: usize) -> Stamp {
        let offset = self.0.outbox_offset(rank, self.0.meeting) + STAMP;
        // SAFETY: aligned and in bounds, and stable as in `bytes`.
        unsafe { self.0.mapping.at(offset, size_of::<Stamp>()).cast::<Stamp>().read() }
    }

    /// The outbox of `rank`, which must have asked for the same `len`.
    #[inline]
    pub fn bytes(self, rank: usize, len: usize) -> &'a [u8] {
        // SAFETY: the owner has published it, and writes it again only after this rank has entered
        // the next meeting, which needs this borrow to have ended.
        unsafe { slice::from_raw_parts(self.0.payload(rank, self.0.meeting, len), len) }
    }
}

impl ArenaWaker {
    /// Wakes this rank, and harmlessly any other that sleeps.
    pub fn wake(&self) {
        (0..2).for_each(|meeting| wake(bell(&self.0, meeting)));
    }
}

#[inline]
fn stride(capacity: usize) -> usize {
    capacity.saturating_add(2 * PAYLOAD - 1) / PAYLOAD * PAYLOAD
}

/// Alternate meetings have a bell each, so a slow rank leaving one wakes nobody in the next.
#[inline]
fn bell(mapping: &Mapping, meeting: u64) -> &Bell {
    mapping.bell((meeting & 1) as usize * 128)
}

#[inline]
fn wake(bell: &Bell) {
    if bell.ring() {
        os::futex_wake_all(&bell.0);
    }
}
