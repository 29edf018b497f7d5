//! What an operation asks for, in bytes and group ranks.

use std::ops::Range;

use super::codec::{Codec, VALUE_BYTES};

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
}

/// An operation. `parts` divide its long buffer; the other holds one part.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Collective<'a> {
    /// In place on the output.
    AllReduce {
        len: usize,
    },
    /// In place on the output, which is only read on the root.
    Broadcast {
        len: usize,
        root: usize,
    },
    /// In place on the output, which is only read on other ranks than the root.
    Reduce {
        len: usize,
        root: usize,
    },
    /// The rank's own part is in the output already, and there is no input.
    AllGather {
        parts: Parts<'a>,
    },
    /// Only the root has an output.
    Gather {
        parts: Parts<'a>,
        root: usize,
    },
    /// Only the root has an input.
    Scatter {
        parts: Parts<'a>,
        root: usize,
    },
    ReduceScatter {
        parts: Parts<'a>,
    },
    /// The divisions of this rank's input and output. Other ranks have their own.
    AllToAll {
        send: Parts<'a>,
        receive: Parts<'a>,
    },
}

impl Collective<'_> {
    pub(crate) fn root(&self) -> Option<usize> {
        match *self {
            Self::Broadcast { root, .. }
            | Self::Reduce { root, .. }
            | Self::Gather { root, .. }
            | Self::Scatter { root, .. } => Some(root),
            _ => None,
        }
    }
}

/// What a schedule needs to know of an operation's elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Elements {
    /// 1, 2, 4, 8 or 16 bytes.
    pub(crate) size: usize,
    /// That of narrow floats, which are decoded so that they accumulate in `f32`.
    pub(crate) codec: Option<&'static dyn Codec>,
}

impl Elements {
    /// Those of an operation that reduces nothing.
    pub(crate) const BYTES: Self = Self { size: 1, codec: None };

    /// How many times longer a partial sum is than an element.
    #[inline]
    pub(crate) fn growth(self) -> usize {
        if self.codec.is_some() { VALUE_BYTES / self.size } else { 1 }
    }
}
