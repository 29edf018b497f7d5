//! Numbers the subgroups that PyTorch makes of a group, through however many backends.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use rankwise_collectives::ProcessGroup;

use crate::sync::lock;

/// Whoever has lent the group may make subgroups too, and counts from the bottom.
const FIRST: u64 = 1 << 63;

type Latest = HashMap<Vec<usize>, u64>;

static PARENTS: Mutex<Vec<(Weak<ProcessGroup>, Latest)>> = Mutex::new(Vec::new());

pub(super) fn next(parent: &Arc<ProcessGroup>, ranks: &[usize]) -> u64 {
    let (mut parents, parent) = (lock(&PARENTS), Arc::downgrade(parent));
    parents.retain(|(it, _)| it.strong_count() > 0);
    let place = parents.iter().position(|(it, _)| it.ptr_eq(&parent)).unwrap_or_else(|| {
        parents.push((parent, Latest::new()));
        parents.len() - 1
    });
    *parents[place].1.entry(ranks.to_vec()).and_modify(|it| *it += 1).or_insert(FIRST)
}
