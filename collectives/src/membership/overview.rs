//! What a rank can tell of itself and its job, for those who only look.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_transport::mesh::Departure;

use super::Membership;
use super::record::Record;

/// A group that this rank has not closed.
#[derive(Debug)]
pub(crate) struct OpenGroup {
    pub(crate) id: u64,
    pub(crate) members: Arc<[usize]>,
    pub(crate) record: Arc<Record>,
    pub(crate) has_failed: bool,
}

impl Membership {
    pub(crate) fn open_groups(&self) -> Vec<OpenGroup> {
        let open = self.groups.values().filter(|it| !it.has_left);
        Vec::from_iter(open.map(|it| OpenGroup {
            id: it.key.id,
            members: it.members.clone(),
            record: it.record.clone(),
            has_failed: it.fault.is_some(),
        }))
    }

    /// The ranks for which a wait of this rank has stalled.
    pub(crate) fn awaits(&self) -> Vec<usize> {
        self.job.awaits()
    }

    pub(crate) fn departure(&self, rank: usize) -> Option<Departure> {
        self.job.departures.get(&rank).map(|it| it.how.clone())
    }

    /// Whether this rank itself is paused.
    pub(crate) fn is_paused(&self, now: Instant) -> bool {
        self.job.leases.holds_own(now)
    }

    /// For how long the job has been paused, all told.
    pub(crate) fn paused_time(&self, now: Instant) -> Duration {
        self.job.leases.paused_time(now)
    }
}
