//! Patterns in which every node does the same, shifted by its number.
//!
//! Each is given as the rounds of a reduce-scatter, after which node `i` has block `i`. The same
//! rounds, backwards and with the arrows reversed, are an all-gather.

use std::ops::Range;

use super::elements::Elements;
use super::emitter::Emitter;
use super::topology::Nodes;
use super::tuning::{self, BANK_BYTES, SLOT_BYTES};
use crate::collective::Parts;
use crate::cut::Cut;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pattern {
    /// Each round passes one block to a neighbour.
    Ring,
    /// Each round passes on the far half of the blocks that a node still holds.
    Halving,
}

impl Pattern {
    pub(super) fn rounds(self, nodes: usize) -> usize {
        match self {
            Self::Ring => nodes - 1,
            Self::Halving => nodes.next_power_of_two().ilog2() as usize,
        }
    }

    /// The most bytes in a segment of blocks that are equally long.
    pub(super) fn segment_bytes(self, piece: usize, nodes: usize, elements: Elements) -> usize {
        match self {
            Self::Ring => piece * nodes,
            Self::Halving => tuning::halving_segment_bytes(piece, nodes, elements),
        }
    }

    /// Where a window's sums start, if they lie in scratch memory. `before` gives the bytes of the
    /// blocks between the emitting node's and the window.
    pub(super) fn sums_start(
        self,
        e: &Emitter,
        window: Window,
        before: impl FnOnce() -> usize,
    ) -> usize {
        e.bank
            + match self {
                // One block is summed while the one before it is still being sent.
                Self::Ring => window.offset % 2 * SLOT_BYTES,
                Self::Halving => before() * e.growth,
            }
    }

    /// Where another node's sums arrive.
    pub(super) fn slot_start(self, e: &Emitter) -> usize {
        e.bank + if self == Self::Ring { 2 * SLOT_BYTES } else { BANK_BYTES / 2 }
    }
}

/// Consecutive nodes, or their blocks. After the last node comes the first.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// How far the first lies beyond the node that is emitting.
    pub(super) offset: usize,
    pub(super) count: usize,
}

impl Window {
    pub(super) const OWN: Self = Self { offset: 0, count: 1 };
    const EMPTY: Self = Self { offset: 0, count: 0 };

    /// The nodes between the emitting one and this window.
    pub(super) fn before(self) -> Self {
        Self { offset: 0, count: self.offset }
    }
}

/// What a node does in one round.
pub(super) struct Round {
    pub(super) to: usize,
    pub(super) sent: Window,
    pub(super) from: usize,
    pub(super) received: Window,
    /// The blocks that are needed for the first time, apart from those sent in round 0.
    pub(super) fresh: Window,
}

/// A pattern as one node sees it. There are at least two nodes.
#[derive(Clone, Copy)]
pub(super) struct Circle {
    pattern: Pattern,
    node: usize,
    nodes: usize,
    pub(super) rounds: usize,
}

impl Circle {
    pub(super) fn new(e: &Emitter, pattern: Pattern) -> Self {
        let nodes = e.nodes.count;
        Self { pattern, node: e.node, nodes, rounds: pattern.rounds(nodes) }
    }

    pub(super) fn scatter_round(&self, round: usize) -> Round {
        let (distance, sent, received, fresh) = match self.pattern {
            Pattern::Ring => {
                let sent = Window { offset: self.nodes - 1 - round, count: 1 };
                let received = Window { offset: sent.offset - 1, count: 1 };
                (1, sent, received, received)
            }
            Pattern::Halving => {
                let held = ((self.nodes - 1) >> round) + 1;
                let kept = held.div_ceil(2);
                let sent = Window { offset: kept, count: held - kept };
                let fresh = if round == 0 { sent.before() } else { Window::EMPTY };
                (kept, sent, Window { offset: 0, ..sent }, fresh)
            }
        };
        let (to, from) = (self.beyond(distance), self.beyond(self.nodes - distance));
        Round { to, sent, from, received, fresh }
    }

    pub(super) fn gather_round(&self, round: usize) -> Round {
        let Round { to, sent, from, received, .. } = self.scatter_round(self.rounds - 1 - round);
        if self.pattern == Pattern::Halving {
            return Round {
                to: from,
                sent: received,
                from: to,
                received: sent,
                fresh: Window::EMPTY,
            };
        }
        // A ring keeps its direction, so that an all-reduce is one steady stream on each link.
        let sent = Window { offset: if round == 0 { 0 } else { self.nodes - round }, count: 1 };
        let received = Window { offset: self.nodes - 1 - round, count: 1 };
        Round { to, sent, from, received, fresh: Window::EMPTY }
    }

    /// The blocks that are complete once `rounds` rounds of an all-gather are, and were not before.
    pub(super) fn gathered(&self, rounds: usize) -> Window {
        rounds.checked_sub(1).map_or(Window::OWN, |round| self.gather_round(round).received)
    }

    /// The window's nodes up to the last node, and those from the first node on.
    pub(super) fn ranges(&self, window: Window) -> [Range<usize>; 2] {
        let first = self.beyond(window.offset);
        let end = first + window.count;
        [first..end.min(self.nodes), 0..end.saturating_sub(self.nodes)]
    }

    fn beyond(&self, distance: usize) -> usize {
        let node = self.node + distance;
        if node < self.nodes { node } else { node - self.nodes }
    }
}

/// Parts cut into segments. A segment has a *slice* of every part, so that all nodes have work in
/// it, and a node's block is the slices of its ranks.
///
/// Splitting a segment divides each node's ranks, which leaves the slices as long as they were.
#[derive(Clone, Copy)]
pub(super) struct Slices<'a> {
    circle: Circle,
    nodes: Nodes<'a>,
    parts: Parts<'a>,
    cuts: usize,
    splits: usize,
    element_size: usize,
    piece: usize,
}

impl<'a> Slices<'a> {
    /// Each part has `cuts` slices, and there are `cuts * splits` segments.
    pub(super) fn new(
        e: &Emitter<'a>,
        circle: Circle,
        parts: Parts<'a>,
        cuts: usize,
        splits: usize,
    ) -> Self {
        let Emitter { nodes, elements, piece, .. } = *e;
        Self { circle, nodes, parts, cuts, splits, element_size: elements.size, piece }
    }

    /// Where a rank's slice lies in the long buffer.
    pub(super) fn of_rank(&self, segment: usize, rank: usize) -> Range<usize> {
        let cut = Cut::new(self.parts.range(rank), self.cuts, self.element_size);
        match self.splits {
            1 => cut.share(segment),
            splits if self.nodes.share_of(rank, splits) == segment % splits => {
                cut.share(segment / splits)
            }
            _ => cut.shares(0..0),
        }
    }

    pub(super) fn ranks(&self, window: Window) -> impl Iterator<Item = usize> + use<'a> {
        let [first, second] = self.circle.ranges(window);
        self.nodes.members(first).chain(self.nodes.members(second))
    }

    pub(super) fn bytes(&self, segment: usize, window: Window) -> usize {
        self.ranks(window).map(|rank| self.of_rank(segment, rank).len()).sum()
    }

    /// The window's slices in the long buffer. Adjacent ones are joined, up to a piece.
    pub(super) fn runs(
        &self,
        segment: usize,
        window: Window,
    ) -> impl Iterator<Item = Range<usize>> {
        let slices = self.ranks(window).map(move |rank| self.of_rank(segment, rank));
        let mut slices = slices.filter(|slice| !slice.is_empty()).peekable();
        std::iter::from_fn(move || {
            let mut run = slices.next()?;
            while let Some(next) =
                slices.next_if(|next| next.start == run.end && next.end - run.start <= self.piece)
            {
                run.end = next.end;
            }
            Some(run)
        })
    }
}
