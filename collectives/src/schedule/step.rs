//! What a schedule is made of.
//!
//! Steps are issued in order, and transfers stay pending in the background. A step waits for any
//! pending transfer that touches the same bytes, if either of them writes. A transfer also waits
//! for room in the window of pending ones. Transfers between two ranks match in order.

use std::ops::Range;

use super::codec::Codec;
use crate::cut::pieces;

/// One of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    /// Never written.
    Input,
    Output,
    /// As long as the [`Depth`](super::Depth) asks, and never read before it is written.
    Scratch,
    /// An `f32` for each element that the rank gives to a compressed sum. It is never transferred.
    Residual,
}

/// Bytes of a buffer, cut on element boundaries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub space: Space,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub(crate) fn input(range: Range<usize>) -> Self {
        Self { space: Space::Input, start: range.start, len: range.len() }
    }

    pub(crate) fn output(range: Range<usize>) -> Self {
        Self { space: Space::Output, start: range.start, len: range.len() }
    }

    pub(crate) fn scratch(start: usize, len: usize) -> Self {
        Self { space: Space::Scratch, start, len }
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    #[inline]
    pub(crate) fn overlaps(&self, other: &Span) -> bool {
        self.space == other.space
            && self.start.max(other.start) < self.range().end.min(other.range().end)
    }

    /// Removes the first `len` bytes, and returns them.
    pub(super) fn split_off_front(&mut self, len: usize) -> Span {
        let front = Span { len, ..*self };
        (self.start, self.len) = (self.start + len, self.len - len);
        front
    }

    /// Consecutive spans of at most `len` bytes; none if this one is empty.
    pub(super) fn pieces(self, len: usize) -> impl Iterator<Item = Span> {
        pieces(self.range(), len).map(move |it| Span { start: it.start, len: it.len(), ..self })
    }
}

/// One action of one rank.
///
/// Steps are issued in order, and transfers (sends and receives) stay pending in the background.
/// A step first waits until it [conflicts](Step::conflicts_with) with no pending transfer and, if
/// it is a transfer, until the [window](super::Depth::window) has room. The transfers from one
/// rank to another match in order and have equal lengths. The end waits for all of them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    /// Never to the rank itself.
    Send {
        to: usize,
        from: Span,
    },
    Receive {
        from: usize,
        into: Span,
    },
    /// The spans are disjoint.
    Copy {
        from: Span,
        into: Span,
    },
    /// `into = into op from` on partial sums, not finished. The spans are disjoint.
    Reduce {
        from: Span,
        into: Span,
    },
    /// The finished left fold of `count` ranks' pieces, which lie back to back in scratch from
    /// `first` on, and apart from `into`.
    Fold {
        first: Span,
        count: usize,
        into: Span,
    },
    /// Averages or scales a sum over all ranks.
    Finish(Span),
    /// Turns `f32` values into the codec's form. The spans are disjoint.
    Encode {
        codec: &'static dyn Codec,
        from: Span,
        into: Span,
    },
    /// The reverse of `Encode`.
    Decode {
        codec: &'static dyn Codec,
        from: Span,
        into: Span,
    },
    /// Adds a span of the residual to `f32` values, and clears it.
    TakeResidual {
        from: Span,
        into: Span,
    },
    /// Turns rounded values in the residual into what they lack of the exact ones in `from`.
    KeepResidual {
        from: Span,
        into: Span,
    },
}

impl Step {
    /// Whether the two touch the same bytes, and one of them writes those.
    #[inline]
    pub(crate) fn conflicts_with(&self, pending_transfer: &Step) -> bool {
        let touches = |mine: Option<Span>, span| mine.is_some_and(|mine| mine.overlaps(span));
        match pending_transfer {
            Step::Send { from, .. } => touches(self.writes(), from),
            Step::Receive { into, .. } => {
                touches(self.writes(), into) || touches(self.reads(), into)
            }
            _ => false,
        }
    }

    /// The bytes that the step reads and does not write.
    #[inline]
    pub(crate) fn reads(&self) -> Option<Span> {
        match *self {
            Step::Send { from, .. }
            | Step::Copy { from, .. }
            | Step::Reduce { from, .. }
            | Step::Encode { from, .. }
            | Step::Decode { from, .. }
            | Step::TakeResidual { from, .. }
            | Step::KeepResidual { from, .. } => Some(from),
            Step::Fold { first, count, .. } => Some(Span { len: first.len * count, ..first }),
            Step::Receive { .. } | Step::Finish(_) => None,
        }
    }

    #[inline]
    pub(crate) fn writes(&self) -> Option<Span> {
        match *self {
            Step::Send { .. } => None,
            Step::Receive { into, .. }
            | Step::Copy { into, .. }
            | Step::Reduce { into, .. }
            | Step::Fold { into, .. }
            | Step::Encode { into, .. }
            | Step::Decode { into, .. }
            | Step::TakeResidual { into, .. }
            | Step::KeepResidual { into, .. }
            | Step::Finish(into) => Some(into),
        }
    }
}
