//! What a caller asks for, apart from its buffers.

use std::borrow::Cow;

use crate::ReduceOp;
use crate::kind::Kind;

#[derive(Debug)]
pub(crate) struct Operation<'a> {
    pub(super) kind: Kind,
    /// 0 where there is none.
    pub(super) root: usize,
    pub(super) reduction: Option<ReduceOp>,
    /// In the uneven form, the elements in each rank's part. In an all-to-all, those that are sent.
    pub(super) counts: Option<Cow<'a, [usize]>>,
    /// Those that an uneven all-to-all receives.
    pub(super) received_counts: Option<Cow<'a, [usize]>>,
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
