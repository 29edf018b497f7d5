//! A collective whose arguments have been checked.

use std::ops::Range;

use rankwise_devices::DType;

use super::layout::Layout;
use crate::collective::{Collective, Division};
use crate::kind::Kind;
use crate::reduce::Reducer;
use crate::{Call, ReduceOp};

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) call: Call,
    pub(crate) kind: Kind,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) root: usize,
    pub(crate) dtype: DType,
    pub(crate) reduction: Option<ReduceOp>,
    /// `None` also for an empty list.
    pub(crate) reducer: Option<Reducer>,
    /// Each rank's part, of all tensors together.
    pub(super) parts: Division,
    /// What an uneven all-to-all receives.
    pub(super) received: Option<Division>,
    /// For a list, the bytes in one part of each tensor.
    pub(crate) list: Option<Vec<usize>>,
    /// If not, what the rank gives lies in its outputs.
    pub(crate) has_inputs: bool,
}

impl Plan {
    #[inline]
    pub(crate) fn collective(&self) -> Collective<'_> {
        let parts = self.parts.parts();
        let received = self.received.as_ref().map_or(parts, Division::parts);
        Collective { kind: self.kind, root: self.root, parts, received }
    }

    /// Where what this rank gives lies in its tensors.
    pub(crate) fn sources(&self) -> Layout<'_> {
        let (collective, shape) = (self.collective(), self.kind.shape());
        let gives = collective.senders(self.size).contains(&self.rank);
        let is_divided = shape.scatters || shape.gathers && !self.has_inputs;
        let ranks = self.ranks(gives, shape.scatters);
        Layout::new(collective.parts, self.list.as_deref(), ranks, is_divided)
    }

    /// Where what it gets belongs.
    pub(crate) fn targets(&self) -> Layout<'_> {
        let (collective, gathers) = (self.collective(), self.kind.shape().gathers);
        let ranks = self.ranks(collective.writes(self.rank), gathers);
        Layout::new(collective.received, self.list.as_deref(), ranks, gathers)
    }

    fn ranks(&self, any: bool, all: bool) -> Range<usize> {
        match (any, all) {
            (false, _) => 0..0,
            (true, false) => self.rank..self.rank + 1,
            (true, true) => 0..self.size,
        }
    }
}
