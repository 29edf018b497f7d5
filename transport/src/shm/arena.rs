//! Memory in which all ranks of a host show each other data.
//!
//! Ranks go through *rounds* in lockstep. Each writes what it has to show, publishes it with a
//! stamp, waits for everyone else, and may then read what they showed. Whoever publishes round
//! `n + 1` has finished reading round `n`, so no closing barrier is needed.
//!
//! What is for everyone goes in an *outbox*, of which a rank has two, used in turn. What is for one
//! peer goes in a *slot*. A pair has two slots and swaps them in every round, so that a rank writes
//! where it has just read: those cache lines are on its core already, and cross once, not twice.
#![allow(unsafe_code)]

use std::io;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use super::copy::Destination;
use super::mapping::{Mapping, Segment};
use super::protocol::Bell;
use crate::sys::os;

/// The words that a rank publishes along with its outbox.
pub type Stamp = [u64; 5];

// An outbox starts with one cache line: signal, stamp, then room for a tiny payload.
const LINE: usize = 64;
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
    slot_capacity: usize,
    /// How far apart outboxes lie, and slots.
    stride: usize,
    slot_stride: usize,
    round: u64,
    /// The ranks below this one are known to have reached the round.
    arrived: usize,
}

/// Interrupts [`Arena::sleep`] from another thread.
#[derive(Debug)]
pub struct ArenaWaker(Arc<Mapping>);

impl Arena {
    /// The size of a segment for `ranks` ranks that each show up to `capacity` bytes in a round.
    pub fn segment_len(ranks: usize, capacity: usize) -> usize {
        let slots = stride(slot_capacity(ranks, capacity)).saturating_mul(ranks);
        let each = stride(capacity).saturating_mul(2).saturating_add(slots);
        each.saturating_mul(ranks).saturating_add(FIRST_OUTBOX)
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
        let slot_capacity = slot_capacity(ranks, capacity);
        let [stride, slot_stride] = [capacity, slot_capacity].map(stride);
        let (round, arrived) = (0, ranks);
        Ok(Self {
            mapping,
            rank,
            ranks,
            capacity,
            slot_capacity,
            stride,
            slot_stride,
            round,
            arrived,
        })
    }

    /// The most bytes that an outbox holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The most bytes that a slot holds: whole cache lines, and together at most the capacity.
    #[inline]
    pub fn slot_capacity(&self) -> usize {
        self.slot_capacity
    }

    /// A handle for interrupting this rank's sleep.
    pub fn waker(&self) -> ArenaWaker {
        ArenaWaker(self.mapping.clone())
    }

    #[inline]
    fn outbox_offset(&self, rank: usize, round: u64) -> usize {
        FIRST_OUTBOX + (2 * rank + (round & 1) as usize) * self.stride
    }

    /// Where `len` bytes lie that `from` shows in `round`, to one rank or to all.
    #[inline(always)]
    fn place(&self, from: usize, to: Option<usize>, round: u64, len: usize) -> *mut u8 {
        assert!(self.arrived == self.ranks && from < self.ranks);
        // Between two ranks, to all and to one are the same, and each takes the better way.
        let is_tiny = len <= LINE - TINY;
        let to = if self.ranks == 2 { (!is_tiny).then_some(from ^ 1) } else { to };
        let offset = match to {
            Some(to) => {
                assert!(len <= self.slot_capacity && to < self.ranks && to != from);
                let (row, column) = if round & 1 == 0 { (from, to) } else { (to, from) };
                self.outbox_offset(self.ranks, 0) + (row * self.ranks + column) * self.slot_stride
            }
            None => {
                assert!(len <= self.capacity);
                self.outbox_offset(from, round) + if is_tiny { TINY } else { PAYLOAD }
            }
        };
        self.mapping.at(offset, len)
    }

    /// Room for `len` bytes to show in the next round, to one peer or to all, but not both.
    ///
    /// # Panics
    ///
    /// Like every access, if the last round is not complete or an argument is out of range.
    #[inline]
    pub fn outgoing(&mut self, to: Option<usize>, len: usize) -> &mut [u8] {
        // SAFETY: all ranks have published the last round, so none still uses these bytes, and
        // none will before `publish`, which needs this borrow to have ended.
        unsafe { slice::from_raw_parts_mut(self.place(self.rank, to, self.round + 1, len), len) }
    }

    /// The `len` bytes that peer `from` showed in the last round, `to_all` or to this rank.
    #[inline]
    pub fn incoming(&self, from: usize, to_all: bool, len: usize) -> &[u8] {
        let start = self.place(from, (!to_all).then_some(self.rank), self.round, len);
        // SAFETY: the peer has published them, and nobody else writes them before this rank has
        // entered the next round, which needs this borrow to have ended.
        unsafe { slice::from_raw_parts(start, len) }
    }

    /// Copies out what is [`incoming`](Self::incoming), where no reply of the same length follows.
    #[inline]
    pub fn take(&mut self, from: usize, to_all: bool, into: &mut [u8], destination: Destination) {
        if into.len() > LINE && (!to_all || self.ranks == 2) {
            destination.take(self.outgoing(Some(from), into.len()), into);
        } else {
            destination.copy(self.incoming(from, to_all, into.len()), into);
        }
    }

    /// The slots from all peers, in rank order. What is left in them goes back in the next round.
    /// `len` is at least a cache line.
    #[inline]
    pub fn slots(&mut self, len: usize) -> impl Iterator<Item = &mut [u8]> {
        assert!(len >= LINE);
        let this = &*self;
        (0..self.ranks).filter(|&peer| peer != this.rank).map(move |peer| {
            // SAFETY: as in `outgoing`, and each peer's slot is apart from the others'.
            unsafe {
                slice::from_raw_parts_mut(
                    this.place(this.rank, Some(peer), this.round + 1, len),
                    len,
                )
            }
        })
    }

    /// What `rank` published in the last round.
    #[inline]
    pub fn stamp(&self, rank: usize) -> Stamp {
        assert!(self.arrived == self.ranks && rank < self.ranks);
        let offset = self.outbox_offset(rank, self.round) + STAMP;
        // SAFETY: aligned and in bounds, and stable as in `incoming`.
        unsafe { self.mapping.at(offset, size_of::<Stamp>()).cast::<Stamp>().read() }
    }

    /// Enters the next round.
    ///
    /// # Panics
    ///
    /// If the last round is not complete.
    #[inline]
    pub fn publish(&mut self, stamp: &Stamp) {
        assert!(self.arrived == self.ranks);
        self.round += 1;
        self.arrived = 0;
        let outbox = self.outbox_offset(self.rank, self.round);
        // SAFETY: aligned and in bounds, and nobody reads it, as in `outgoing`.
        unsafe {
            self.mapping.at(outbox + STAMP, size_of::<Stamp>()).cast::<Stamp>().write(*stamp)
        };
        self.mapping.signal(outbox).publish(self.round);
    }

    /// Whether `rank` has entered the current round.
    #[inline]
    pub fn has_arrived(&self, rank: usize) -> bool {
        assert!(rank < self.ranks);
        rank == self.rank
            || self.mapping.signal(self.outbox_offset(rank, self.round)).read() == self.round
    }

    #[inline]
    fn all_arrived(&mut self) -> bool {
        while self.arrived < self.ranks && self.has_arrived(self.arrived) {
            self.arrived += 1;
        }
        self.arrived == self.ranks
    }

    /// Whether everyone has entered the round. The first rank to see that wakes the sleepers.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let complete = self.all_arrived();
        if complete {
            wake(bell(&self.mapping, self.round));
        }
        complete
    }

    /// Sleeps until the round is complete, a waker is used, or `limit` passes.
    ///
    /// `interrupted` is asked last, so what is set before a waker is used is never slept through.
    pub fn sleep(&mut self, limit: Duration, interrupted: impl FnOnce() -> bool) {
        let value = bell(&self.mapping, self.round).listen();
        if !self.all_arrived() && !interrupted() {
            os::futex_wait(&bell(&self.mapping, self.round).0, value, limit);
        }
    }
}

impl ArenaWaker {
    /// Wakes this rank, and harmlessly any other that sleeps.
    pub fn wake(&self) {
        (0..2).for_each(|round| wake(bell(&self.0, round)));
    }
}

fn slot_capacity(ranks: usize, capacity: usize) -> usize {
    capacity / ranks.saturating_sub(1).max(1) / LINE * LINE
}

#[inline]
fn stride(capacity: usize) -> usize {
    capacity.saturating_add(2 * PAYLOAD - 1) / PAYLOAD * PAYLOAD
}

/// Alternate rounds have a bell each, so a slow rank leaving one wakes nobody in the next.
#[inline]
fn bell(mapping: &Mapping, round: u64) -> &Bell {
    mapping.bell((round & 1) as usize * 128)
}

#[inline]
fn wake(bell: &Bell) {
    if bell.ring() {
        os::futex_wake_all(&bell.0);
    }
}
