//! How far a rank's program has come, read from the records that its calls write anyway.

use std::collections::BTreeMap;

use crate::membership::OpenGroup;

#[derive(Debug, Default)]
pub(super) struct CallCounter {
    /// The length of each group's record at the last update, by the group's id.
    lengths: BTreeMap<u64, u64>,
    /// The collectives of all groups.
    pub(super) total: u64,
}

impl CallCounter {
    /// Gives the ids of the groups that have had collectives since the last update.
    pub(super) fn update(&mut self, groups: &[OpenGroup]) -> Vec<u64> {
        let lengths = BTreeMap::from_iter(groups.iter().map(|it| (it.id, it.record.len())));
        let mut active = Vec::new();
        for (id, len) in &lengths {
            // A record begins with the set-up.
            let new = len.saturating_sub(*self.lengths.get(id).unwrap_or(&1));
            self.total += new;
            active.extend((new > 0).then_some(*id));
        }
        self.lengths = lengths;
        active
    }
}
