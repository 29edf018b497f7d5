//! The collective that opens every round.
//!
//! Once it has succeeded on a rank, all ranks have completed the round before. So ranks are never
//! more than a round apart, and only then may that round's result be overwritten.

use std::sync::Arc;

use rankwise_collectives::{ProcessGroup, ReduceOp, Work};

use crate::error::Result;

/// What a rank says, or what any rank has said: each field is the greatest of all.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header {
    /// The program goes on, which it doesn't in its last round.
    pub(crate) goes_on: bool,
    /// In a last round, something that takes all ranks must come before the end.
    pub(crate) has_more: bool,
    /// In a broadcast, the root's world rank. It stays only if all ranks name the same.
    pub(crate) root: Option<usize>,
    /// The admission that is under way can't take its next step yet, or ever.
    pub(crate) is_pending: bool,
    pub(crate) has_failed: bool,
    /// Only rank 0 offers one.
    pub(crate) offer: Offer,
}

/// An admission that is to begin, unless it has no newcomers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Offer {
    pub(crate) newcomers: usize,
    pub(crate) port: u16,
    pub(crate) name: u64,
}

#[derive(Debug)]
pub(crate) struct Started(Work<[u64; 9]>);

impl Header {
    pub(crate) fn going_on() -> Self {
        Self { goes_on: true, ..Self::default() }
    }

    pub(crate) fn start(self, group: &Arc<ProcessGroup>) -> Started {
        let Self { goes_on, has_more, root, is_pending, has_failed, offer } = self;
        let [a, b, c, d] = [goes_on, has_more, is_pending, has_failed].map(u64::from);
        let root = root.map_or(u64::MAX, |root| root as u64);
        let Offer { newcomers, port, name } = offer;
        let words = [a, b, c, d, root, !root, newcomers as u64, port.into(), name];
        Started(group.start_task(words, size_of_val(&words), |group, words| {
            group.on_behalf_of("elastic_step_or_end", || group.all_reduce(words, ReduceOp::Max))
        }))
    }

    pub(crate) fn exchange(self, group: &Arc<ProcessGroup>) -> Result<Self> {
        self.start(group).wait()
    }
}

impl Started {
    pub(crate) fn wait(self) -> Result<Header> {
        let [a, b, c, d, root, inverse, newcomers, port, name] = self.0.wait()?;
        let offer = Offer { newcomers: newcomers as usize, port: port as u16, name };
        let [goes_on, has_more, is_pending, has_failed] = [a, b, c, d].map(|it| it != 0);
        let root = (root == !inverse && root != u64::MAX).then_some(root as usize);
        Ok(Header { goes_on, has_more, root, is_pending, has_failed, offer })
    }
}
