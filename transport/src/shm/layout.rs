//! Where everything lies in an arena.

/// A cache line.
pub(super) const LINE: usize = 64;
/// Some cores fetch lines in pairs, so what different ranks write lies this far apart.
const PAIR: usize = 2 * LINE;
const PAGE: usize = 4096;
/// A multiple of every page size in use.
pub(super) const ALIGNMENT: usize = 64 << 10;

/// The sizes of an arena, on which all its ranks must agree.
///
/// It holds two bells and the tree's counters, two outboxes for each rank and two for the rank that
/// closes a round, and then the slots.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub(super) ranks: usize,
    pub(super) outbox_capacity: usize,
    pub(super) slot_capacity: usize,
    first_outbox: usize,
    outbox_stride: usize,
    /// Whole pages, so that each can lie in its owner's NUMA node.
    rank_stride: usize,
    first_slot: usize,
    slot_stride: usize,
}

impl Layout {
    /// For `ranks` ranks that in a round show up to `outbox` bytes to all, or `slot` bytes to each.
    pub fn new(ranks: usize, outbox: usize, slot: usize) -> Self {
        let [outbox_stride, slot_stride] =
            [outbox, slot].map(|it| it.next_multiple_of(PAIR) + PAIR);
        let first_outbox = ((2 + ranks) * PAIR).next_multiple_of(PAGE);
        let rank_stride = (2 * outbox_stride + PAGE).next_multiple_of(PAGE);
        Self {
            ranks,
            outbox_capacity: outbox,
            slot_capacity: slot,
            first_outbox,
            outbox_stride,
            rank_stride,
            first_slot: first_outbox + (ranks + 1) * rank_stride,
            slot_stride,
        }
    }

    /// The bytes of one arena. Several may follow each other in a segment.
    pub fn bytes(&self) -> usize {
        (self.first_slot + self.ranks * self.ranks * self.slot_stride).next_multiple_of(ALIGNMENT)
    }

    /// The most bytes that an outbox holds.
    #[inline]
    pub fn outbox_capacity(&self) -> usize {
        self.outbox_capacity
    }

    /// The most bytes that a slot holds.
    #[inline]
    pub fn slot_capacity(&self) -> usize {
        self.slot_capacity
    }

    /// Alternate rounds have a bell each, so a slow rank leaving one wakes nobody in the next.
    #[inline]
    pub(super) fn bell(round: u64) -> usize {
        (round & 1) as usize * PAIR
    }

    /// A tree has fewer nodes than ranks.
    #[inline]
    pub(super) fn counter(&self, node: usize) -> usize {
        assert!(node < self.ranks);
        (2 + node) * PAIR
    }

    /// The number of ranks stands for whoever closes the round.
    #[inline]
    pub(super) fn outbox(&self, rank: usize, round: u64) -> usize {
        // At the same place in their pages, all signals would compete for one set of a cache.
        let start = self.first_outbox + rank * self.rank_stride + rank * PAIR % PAGE;
        start + (round & 1) as usize * self.outbox_stride
    }

    /// Where in an outbox `len` bytes start. A tiny payload follows the `header` in its line.
    #[inline]
    pub(super) fn payload(&self, header: usize, len: usize) -> usize {
        assert!(len <= self.outbox_capacity);
        if header + len <= LINE { header } else { PAIR }
    }

    /// A pair of ranks swaps its two slots in every round.
    #[inline]
    pub(super) fn slot(&self, from: usize, to: usize, round: u64) -> usize {
        assert!(from < self.ranks && to < self.ranks && to != from);
        let (row, column) = if round & 1 == 0 { (from, to) } else { (to, from) };
        self.first_slot + (row * self.ranks + column) * self.slot_stride
    }
}
