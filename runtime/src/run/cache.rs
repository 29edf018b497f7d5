//! The plans that a session has made, up to a limit.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::plan::Plan;
use crate::{NodeId, ValueId};

/// All that a plan depends on and that can change within a session.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub function: usize,
    pub start: usize,
    pub shapes: BTreeMap<ValueId, Vec<usize>>,
    pub watched: Option<BTreeSet<NodeId>>,
}

/// Forgets the plan that has gone unused the longest.
#[derive(Debug)]
pub struct Plans {
    plans: HashMap<Key, (Arc<Plan>, u64)>,
    limit: usize,
    clock: u64,
    pub made: u64,
}

impl Plans {
    pub fn new(limit: usize) -> Self {
        Self { plans: HashMap::new(), limit, clock: 0, made: 0 }
    }

    pub fn len(&self) -> usize {
        self.plans.len()
    }

    pub fn clear(&mut self) {
        self.plans.clear();
    }

    /// Keeps the plans of the functions that `keeps` accepts.
    pub fn retain(&mut self, keeps: impl Fn(usize) -> bool) {
        self.plans.retain(|key, _| keeps(key.function));
    }

    pub fn get(&mut self, key: &Key) -> Option<Arc<Plan>> {
        self.clock += 1;
        let (plan, used) = self.plans.get_mut(key)?;
        *used = self.clock;
        Some(plan.clone())
    }

    pub fn insert(&mut self, key: Key, plan: Arc<Plan>) {
        self.made += 1;
        self.plans.insert(key, (plan, self.clock));
        if self.plans.len() > self.limit {
            let oldest = self.plans.values().map(|&(_, used)| used).min();
            self.plans.retain(|_, &mut (_, used)| Some(used) != oldest);
        }
    }
}
