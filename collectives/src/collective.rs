//! A collective in bytes and group ranks, as carriers and schedules see it.

use std::ops::Range;

use crate::Compression;
use crate::cut::within;
use crate::kind::{Flow, Kind};

/// How a buffer is divided among ranks, in rank order.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Parts<'a> {
    /// This many bytes each.
    Even(usize),
    /// Byte offsets that start at 0: one for each rank, and the total.
    Uneven(&'a [usize]),
    /// Each rank's bytes, with gaps between them. Only for an all-gather or a reduce-scatter.
    Apart(&'a [Range<usize>]),
}

impl Parts<'_> {
    #[inline]
    pub(crate) fn range(&self, rank: usize) -> Range<usize> {
        match *self {
            Parts::Even(len) => rank * len..(rank + 1) * len,
            Parts::Uneven(offsets) => offsets[rank]..offsets[rank + 1],
            Parts::Apart(ranges) => ranges[rank].clone(),
        }
    }

    #[inline]
    pub(crate) fn total(&self, ranks: usize) -> usize {
        match *self {
            Parts::Even(len) => ranks * len,
            Parts::Uneven(offsets) => offsets[ranks],
            Parts::Apart(ranges) => ranges.iter().map(Range::len).sum(),
        }
    }

    #[inline]
    pub(crate) fn largest(&self, ranks: usize) -> usize {
        match *self {
            Parts::Even(len) => len,
            _ => (0..ranks).map(|rank| self.range(rank).len()).max().unwrap_or(0),
        }
    }

    /// What `piece` covers of each part, packed.
    pub(crate) fn within(&self, piece: &Range<usize>, ranks: usize) -> Division {
        let len = |rank| within(self.range(rank), piece).len();
        match self {
            Parts::Even(_) => Division::Even(len(0)),
            _ => Division::uneven((0..ranks).map(len)),
        }
    }
}

/// [`Parts`] that own their offsets.
#[derive(Clone, Debug)]
pub(crate) enum Division {
    Even(usize),
    Uneven(Vec<usize>),
}

impl Division {
    pub(crate) fn uneven(lengths: impl ExactSizeIterator<Item = usize>) -> Self {
        let mut offsets = Vec::with_capacity(lengths.len() + 1);
        offsets.push(0);
        lengths.for_each(|len| offsets.push(offsets[offsets.len() - 1] + len));
        Self::Uneven(offsets)
    }

    #[inline]
    pub(crate) fn parts(&self) -> Parts<'_> {
        match self {
            Self::Even(len) => Parts::Even(*len),
            Self::Uneven(offsets) => Parts::Uneven(offsets),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Collective<'a> {
    pub(crate) kind: Kind,
    /// 0 where there is none.
    pub(crate) root: usize,
    /// Each rank's part. In place, that is the whole buffer. In an all-to-all, what this rank sends.
    pub(crate) parts: Parts<'a>,
    /// The same, except that in an all-to-all it is what this rank receives.
    pub(crate) received: Parts<'a>,
    /// The longest part of any rank, if ranks with private counts have already exchanged them.
    pub(crate) longest: Option<usize>,
    /// That of an all-reduce or a reduce-scatter, between hosts.
    pub(crate) compression: Option<Compression>,
    pub(crate) has_residual: bool,
}

impl<'a> Collective<'a> {
    #[inline]
    pub(crate) fn new(kind: Kind, root: usize, parts: Parts<'a>) -> Self {
        Self {
            kind,
            root,
            parts,
            received: parts,
            longest: None,
            compression: None,
            has_residual: false,
        }
    }

    #[inline]
    pub(crate) fn root(&self) -> Option<usize> {
        (self.kind.shape().flow != Flow::All).then_some(self.root)
    }

    /// Whether no rank but this one knows how much this one sends.
    #[inline]
    pub(crate) fn has_private_counts(&self) -> bool {
        self.kind == Kind::AllToAll && !matches!(self.parts, Parts::Even(_))
    }

    /// The ranks that have an input.
    #[inline]
    pub(crate) fn senders(&self, ranks: usize) -> Range<usize> {
        if self.kind.shape().flow == Flow::FromRoot { self.root..self.root + 1 } else { 0..ranks }
    }

    /// Whether the output of `rank` is written.
    #[inline]
    pub(crate) fn writes(&self, rank: usize) -> bool {
        let shape = self.kind.shape();
        match shape.flow {
            Flow::All => true,
            Flow::FromRoot => shape.scatters || rank != self.root,
            Flow::ToRoot => rank == self.root,
        }
    }

    /// Where what goes from one rank to another lies in the sender's input.
    #[inline(always)]
    pub(crate) fn source(&self, from: usize, to: usize) -> Range<usize> {
        if self.kind.shape().scatters { self.parts.range(to) } else { self.alone(from) }
    }

    /// Where it lies in the receiver's output.
    #[inline(always)]
    pub(crate) fn target(&self, from: usize, to: usize) -> Range<usize> {
        if self.kind.shape().gathers { self.received.range(from) } else { self.alone(to) }
    }

    #[inline]
    fn alone(&self, rank: usize) -> Range<usize> {
        0..self.parts.range(rank).len()
    }
}
