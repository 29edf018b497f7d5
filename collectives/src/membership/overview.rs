//! What a rank can tell of itself and its job, for those who only look.

use std::sync::Arc;

use super::Membership;
use super::record::Record;

/// A group that this rank has not closed.
#[derive(Debug)]
pub(crate) struct OpenGroup {
    pub(crate) members: Arc<[usize]>,
    pub(crate) record: Arc<Record>,
    pub(crate) has_failed: bool,
}

impl Membership {
    pub(crate) fn open_groups(&self) -> Vec<OpenGroup> {
        let open = self.groups.values().filter(|it| !it.has_left);
        Vec::from_iter(open.map(|it| OpenGroup {
            members: it.members.clone(),
            record: it.record.clone(),
            has_failed: it.fault.is_some(),
        }))
    }

    /// The ranks for which a wait of this rank has stalled.
    pub(crate) fn awaits(&self) -> Vec<usize> {
        self.job.awaits()
    }
}
