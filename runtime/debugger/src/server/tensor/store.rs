//! The tensors that are held, within a budget.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::content::Held;
use crate::model::Name;
use crate::server::limits;

/// Drops the tensor that was used longest ago. Those of the first origins stay, in up to half of it.
pub struct Store {
    entries: BTreeMap<u64, Entry>,
    budget: usize,
    used: usize,
    /// Gives ids, and the order of use.
    clock: u64,
}

struct Entry {
    held: Arc<Held>,
    bytes: usize,
    is_pinned: bool,
    used_at: u64,
}

impl Store {
    pub fn new(budget: usize) -> Self {
        Self { entries: BTreeMap::new(), budget, used: 0, clock: 0 }
    }

    /// The most bytes that one tensor may have.
    pub fn largest(&self) -> usize {
        self.budget / 4
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.used = 0;
    }

    pub fn unpin_all(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.is_pinned = false);
    }

    pub fn insert(&mut self, mut held: Held, wants_pin: bool) -> Arc<Held> {
        let bytes = held.content.array.as_ref().map_or(0, |array| array.bytes.len());
        while self.used + bytes > self.budget || self.entries.len() >= limits::TENSORS {
            let oldest = self.entries.iter().min_by_key(|(_, it)| (it.is_pinned, it.used_at));
            let Some((&id, entry)) = oldest else { break };
            self.used -= entry.bytes;
            self.entries.remove(&id);
        }
        let pinned = || self.entries.values().filter(|entry| entry.is_pinned);
        let is_pinned = wants_pin
            && pinned().count() < limits::TENSORS / 2
            && pinned().map(|entry| entry.bytes).sum::<usize>() + bytes <= self.budget / 2;
        self.clock += 1;
        self.used += bytes;
        held.id = self.clock;
        let held = Arc::new(held);
        let entry = Entry { held: held.clone(), bytes, is_pinned, used_at: self.clock };
        self.entries.insert(held.id, entry);
        held
    }

    pub fn get(&mut self, id: u64) -> Option<Arc<Held>> {
        let entry = self.entries.get_mut(&id)?;
        self.clock += 1;
        entry.used_at = self.clock;
        Some(entry.held.clone())
    }

    pub fn latest(
        &mut self,
        rank: u32,
        name: &Name,
        is_wanted: impl Fn(&Held) -> bool,
    ) -> Option<Arc<Held>> {
        let mut all = self.entries.values().map(|entry| &entry.held);
        let id = all.rfind(|held| held.rank == rank && held.name == *name && is_wanted(held))?.id;
        self.get(id)
    }
}
