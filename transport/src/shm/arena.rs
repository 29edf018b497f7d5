//! Memory in which all ranks of a host show each other data.
//!
//! Ranks go through *rounds* in lockstep. Each writes what it has to show, publishes it with a
//! stamp, waits for everyone else, and may then read what they showed. Whoever publishes round
//! `n + 1` has finished reading round `n`, so no closing barrier is needed.
//!
//! What is for everyone goes in an *outbox*, of which a rank has two, used in turn. What is for one
//! peer goes in a *slot*. A pair has two slots and swaps them in every round, so that a rank writes
//! where it has just read: those cache lines are on its core already, and cross once, not twice.
//!
//! A few ranks each watch all the others' signals. Many arrive in a tree instead: whoever comes
//! last to a node compares its children's stamps and goes on up, and the last at the root *closes* the
//! round with a signal that all watch. No rank waits on the way, so a round takes each one turn on a core.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use super::copy::Destination;
use super::layout::{LINE, Layout};
use super::mapping::{Mapping, Segment};
use super::protocol::{Bell, Signal};
use super::tree::{self, Domain, Node};
use crate::sys::os;

/// The words that a rank publishes along with its outbox.
pub type Stamp = [u64; 5];

type Combine<'a> = &'a mut dyn FnMut(&Arena, &mut [u8]);

// An outbox starts with one cache line: signal, stamp, then room for a tiny payload.
const STAMP: usize = size_of::<Signal>();
const HEADER: usize = STAMP + size_of::<Stamp>();

/// One rank's place in the arena.
#[derive(Debug)]
pub struct Arena {
    mapping: Arc<Mapping>,
    layout: Layout,
    rank: usize,
    /// Empty without a tree.
    path: Vec<Node>,
    round: u64,
    /// The ranks below this one are known to have reached the round.
    arrived: usize,
    reads: Cell<u64>,
}

/// Interrupts [`Arena::sleep`] from another thread.
#[derive(Debug)]
pub struct ArenaWaker(Arc<Mapping>);

impl Arena {
    /// Takes a place in arena number `index` of a fresh segment. With each rank's `domains`, ranks
    /// arrive in a tree.
    ///
    /// # Safety
    ///
    /// Everyone who holds the segment must use it only through this function, with the same `layout`
    /// and `domains`, and each with a different `rank` or `index`.
    pub unsafe fn attach(
        (segment, index): (&Segment, usize),
        layout: Layout,
        rank: usize,
        domains: Option<&[Domain]>,
    ) -> io::Result<Self> {
        assert!(rank < layout.ranks && domains.is_none_or(|all| all.len() == layout.ranks));
        let mapping = Arc::new(segment.map(index * layout.bytes(), layout.bytes())?);
        // A page goes to the NUMA node that touches it first, and peers would be first to look here.
        (0..2).for_each(|round| mapping.signal(layout.outbox(rank, round)).publish(0));
        let path = domains.map_or(Vec::new(), |domains| tree::path(rank, domains));
        let (round, arrived, reads) = (0, layout.ranks, Cell::new(0));
        Ok(Self { mapping, layout, rank, path, round, arrived, reads })
    }

    /// Its sizes.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether ranks arrive in a tree.
    #[inline]
    pub fn has_tree(&self) -> bool {
        !self.path.is_empty()
    }

    /// How many rounds this rank has entered, and how many stamps and payloads it has read.
    pub fn rounds_and_reads(&self) -> [u64; 2] {
        [self.round, self.reads.get()]
    }

    /// A handle for interrupting this rank's sleep.
    pub fn waker(&self) -> ArenaWaker {
        ArenaWaker(self.mapping.clone())
    }

    #[inline]
    fn is_complete(&self) -> bool {
        self.arrived == self.layout.ranks
    }

    /// Where `len` bytes lie that `from` shows in `round`, to one rank or to all.
    #[inline(always)]
    fn place(&self, from: usize, to: Option<usize>, round: u64, len: usize) -> *mut u8 {
        assert!(self.is_complete() && from < self.layout.ranks);
        // Between two ranks, to all and to one are the same, and each takes the better way.
        let is_tiny = len <= LINE - HEADER;
        match if self.layout.ranks == 2 { (!is_tiny).then_some(from ^ 1) } else { to } {
            Some(to) => {
                assert!(len <= self.layout.slot_capacity);
                self.mapping.at(self.layout.slot(from, to, round), len)
            }
            None => self.payload(from, round, len),
        }
    }

    #[inline(always)]
    fn payload(&self, rank: usize, round: u64, len: usize) -> *mut u8 {
        self.mapping.at(self.layout.outbox(rank, round) + self.layout.payload(HEADER, len), len)
    }

    /// Room for `len` bytes to show in the next round, to one peer or to all. Only more than two ranks can do both.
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
        self.reads.update(|reads| reads + 1);
        let start = self.place(from, (!to_all).then_some(self.rank), self.round, len);
        // SAFETY: the peer has published them, and nobody else writes them before this rank has
        // entered the next round, which needs this borrow to have ended.
        unsafe { slice::from_raw_parts(start, len) }
    }

    /// Both what is [`outgoing`](Self::outgoing) to `peer`, and what it showed to all, among more than two ranks.
    #[inline]
    pub fn slot_and_outbox(
        &mut self,
        peer: usize,
        given: usize,
        shown: usize,
    ) -> (&mut [u8], &[u8]) {
        assert!(self.layout.ranks > 2);
        let slot = self.place(self.rank, Some(peer), self.round + 1, given);
        // SAFETY: as in `outgoing`, and a slot lies apart from the outboxes.
        (unsafe { slice::from_raw_parts_mut(slot, given) }, self.incoming(peer, true, shown))
    }

    /// Copies out what is [`incoming`](Self::incoming), where no reply of the same length follows.
    #[inline]
    pub fn take(&mut self, from: usize, to_all: bool, into: &mut [u8], destination: Destination) {
        if into.len() > LINE && (!to_all || self.layout.ranks == 2) {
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
        (0..self.layout.ranks).filter(|&peer| peer != this.rank).map(move |peer| {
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
        assert!(self.is_complete() && rank < self.layout.ranks);
        // SAFETY: all have arrived.
        unsafe { self.read_stamp(rank) }
    }

    /// # Safety
    /// `rank` is known to have entered the current round.
    #[inline]
    unsafe fn read_stamp(&self, rank: usize) -> Stamp {
        self.reads.update(|reads| reads + 1);
        // SAFETY: aligned and in bounds, and stable as in `incoming`.
        unsafe { self.stamp_of(rank).read() }
    }

    #[inline]
    fn stamp_of(&self, rank: usize) -> *mut Stamp {
        self.mapping.at(self.layout.outbox(rank, self.round) + STAMP, size_of::<Stamp>()).cast()
    }

    #[inline]
    fn signal(&self, rank: usize) -> &Signal {
        self.mapping.signal(self.layout.outbox(rank, self.round))
    }

    /// Whether the tree has found that all stamps of the last round were the same.
    #[inline]
    pub fn is_unanimous(&self) -> bool {
        self.has_tree() && self.signal(self.layout.ranks).read() == closing(self.round, true)
    }

    /// Enters the next round.
    ///
    /// # Panics
    ///
    /// If the last round is not complete.
    #[inline]
    pub fn publish(&mut self, stamp: &Stamp) {
        self.publish_and_combine(stamp, 0, &mut |_, _| {});
    }

    /// [`publish`](Self::publish), where the rank that closes a unanimous round first runs `combine`.
    /// That may read what all have shown, and writes the `len` bytes that are [`combined`](Self::combined).
    #[inline(always)]
    pub fn publish_and_combine(&mut self, stamp: &Stamp, len: usize, combine: Combine<'_>) {
        assert!(self.is_complete());
        self.round += 1;
        self.arrived = 0;
        // SAFETY: aligned and in bounds, and nobody reads it, as in `outgoing`.
        unsafe { self.stamp_of(self.rank).write(*stamp) };
        if self.has_tree() {
            self.climb(stamp, len, combine);
        }
        // Last, so that a rank which stops on its way up the tree is among those that are missing.
        self.signal(self.rank).publish(self.round);
    }

    #[inline(never)]
    fn climb(&mut self, stamp: &Stamp, len: usize, combine: Combine<'_>) {
        let mut is_unanimous = true;
        for Node { index, children } in &self.path {
            let counter = self.mapping.counter(self.layout.counter(*index));
            let Some(all_are) = counter.arrive(children.len(), is_unanimous) else { return };
            // SAFETY: the counter shows that every rank under this node has arrived.
            let agrees = |&child: &usize| unsafe { self.read_stamp(child) } == *stamp;
            is_unanimous = all_are && children.iter().all(agrees);
        }
        self.arrived = self.layout.ranks;
        if is_unanimous {
            let start = self.payload(self.layout.ranks, self.round, len);
            // SAFETY: only this rank closes the round, and the others read the bytes after that.
            combine(self, unsafe { slice::from_raw_parts_mut(start, len) });
        }
        self.signal(self.layout.ranks).publish(closing(self.round, is_unanimous));
        wake(bell(&self.mapping, self.round));
    }

    /// The `len` bytes that were written by the rank that closed the last round.
    #[inline]
    pub fn combined(&self, len: usize) -> &[u8] {
        assert!(self.is_complete());
        self.reads.update(|reads| reads + 1);
        // SAFETY: as in `incoming`.
        unsafe { slice::from_raw_parts(self.payload(self.layout.ranks, self.round, len), len) }
    }

    /// Whether `rank` has done its part of the current round.
    #[inline]
    pub fn has_arrived(&self, rank: usize) -> bool {
        assert!(rank < self.layout.ranks);
        rank == self.rank || self.signal(rank).read() == self.round
    }

    #[inline]
    fn all_arrived(&mut self) -> bool {
        if !self.has_tree() {
            while !self.is_complete() && self.has_arrived(self.arrived) {
                self.arrived += 1;
            }
        } else if self.signal(self.layout.ranks).read() | 1 == closing(self.round, true) {
            self.arrived = self.layout.ranks;
        }
        self.is_complete()
    }

    /// Whether everyone has entered the round. The first rank to see that wakes the sleepers.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let complete = self.all_arrived();
        if complete && !self.has_tree() {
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

/// The signal that closes a round.
#[inline]
fn closing(round: u64, is_unanimous: bool) -> u64 {
    round << 1 | u64::from(is_unanimous)
}

#[inline]
fn bell(mapping: &Mapping, round: u64) -> &Bell {
    mapping.bell(Layout::bell(round))
}

#[inline]
fn wake(bell: &Bell) {
    if bell.ring() {
        os::futex_wake_all(&bell.0);
    }
}
