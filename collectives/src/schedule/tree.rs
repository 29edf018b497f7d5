//! Trees over the numbers `0..size`, rooted at 0.

use super::algorithm::Algorithm;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tree {
    Binomial,
    Binary,
    Chain,
    Star,
}

impl Tree {
    /// The tree along which a family broadcasts and reduces.
    pub(super) fn of(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::Tree => Self::Binomial,
            Algorithm::Halving => Self::Binary,
            Algorithm::Ring => Self::Chain,
            Algorithm::Pairwise => Self::Star,
        }
    }

    pub(super) fn parent(self, vertex: usize) -> Option<usize> {
        let before = vertex.checked_sub(1)?;
        Some(match self {
            Self::Binomial => vertex & before,
            Self::Binary => before / 2,
            Self::Chain => before,
            Self::Star => 0,
        })
    }

    /// The children, shallowest subtree first: that is the order in which their sums are ready.
    pub(super) fn children(
        self,
        vertex: usize,
        size: usize,
    ) -> impl DoubleEndedIterator<Item = usize> {
        let most = match self {
            Self::Binomial => self.fanout(size).min(vertex.trailing_zeros() as usize),
            Self::Binary => 2,
            Self::Star if vertex > 0 => 0,
            Self::Chain | Self::Star => self.fanout(size),
        };
        let child = move |index: usize| match self {
            Self::Binomial => vertex + (1 << index),
            Self::Binary => 2 * vertex + 2 - index,
            Self::Chain | Self::Star => vertex + 1 + index,
        };
        (0..most).map(child).filter(move |&child| child < size)
    }

    /// How many children the root has. No vertex has more.
    pub(super) fn fanout(self, size: usize) -> usize {
        match self {
            Self::Binomial => size.next_power_of_two().ilog2() as usize,
            Self::Binary => 2.min(size - 1),
            Self::Chain => 1.min(size - 1),
            Self::Star => size - 1,
        }
    }

    /// The most hops from the root.
    pub(super) fn depth(self, size: usize) -> usize {
        match self {
            Self::Binomial | Self::Binary => size.ilog2() as usize,
            Self::Chain => size - 1,
            Self::Star => 1.min(size - 1),
        }
    }

    /// For how many pieces' time a broadcast goes on after the root has sent its last.
    pub(super) fn lag(self, size: usize) -> usize {
        match self {
            Self::Binomial | Self::Star => 0,
            Self::Binary | Self::Chain => self.depth(size).saturating_sub(1),
        }
    }
}
