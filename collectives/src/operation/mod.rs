//! A collective from its caller's words to what a carrier needs.
//!
//! An [`Operation`] is what was asked for, and [`Buffers`] what it was asked of. The checker makes a
//! [`Plan`] of the two, which has the [`Call`](crate::Call) that ranks compare.

mod buffers;
mod layout;
mod plan;

use std::borrow::Cow;

pub(crate) use buffers::{Buffers, input, list, lists, one, pair};
pub(crate) use layout::Slice;
pub(crate) use plan::{Checked, Extent, Plan, check_len, check_root, reducer};

use crate::ReduceOp;
use crate::kind::Kind;

#[derive(Debug)]
pub(crate) struct Operation<'a> {
    kind: Kind,
    /// 0 where there is none.
    root: usize,
    reduction: Option<ReduceOp>,
    /// In the uneven form, the elements in each rank's part. In an all-to-all, those that are sent.
    counts: Option<Cow<'a, [usize]>>,
    /// Those that an uneven all-to-all receives.
    received_counts: Option<Cow<'a, [usize]>>,
}

impl<'a> Operation<'a> {
    #[inline]
    pub(crate) fn new(kind: Kind) -> Self {
        Self { kind, root: 0, reduction: None, counts: None, received_counts: None }
    }

    #[inline]
    pub(crate) fn rooted(self, root: usize) -> Self {
        Self { root, ..self }
    }

    #[inline]
    pub(crate) fn reducing(self, op: ReduceOp) -> Self {
        Self { reduction: Some(op), ..self }
    }

    #[inline]
    pub(crate) fn uneven(self, counts: &'a [usize]) -> Self {
        Self { counts: Some(counts.into()), ..self }
    }

    #[inline]
    pub(crate) fn receiving(self, counts: &'a [usize]) -> Self {
        Self { received_counts: Some(counts.into()), ..self }
    }

    /// For an operation that outlives its call.
    #[inline]
    pub(crate) fn into_owned(self) -> Operation<'static> {
        let own = |counts: Cow<'_, [usize]>| Cow::Owned(counts.into_owned());
        let (counts, received_counts) = (self.counts.map(own), self.received_counts.map(own));
        Operation { counts, received_counts, ..self }
    }
}
