//! A store for the threads of one process.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::table::Table;
use super::{Store, StoreError};
use crate::lock;
use crate::net::{deadline_after, time_left};

/// A store in this process's memory. Clones share their contents.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Shared>);

#[derive(Default)]
struct Shared {
    table: Mutex<Table>,
    changed: Condvar,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let outcome = change(&mut lock(&self.0.table));
        self.0.changed.notify_all();
        outcome
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.change(|table| table.set(key.as_bytes(), value))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(lock(&self.0.table).get(key.as_bytes()).map(<[u8]>::to_vec))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
        self.change(|table| table.add(key.as_bytes(), delta))
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.change(|table| Ok(table.compare_set(key.as_bytes(), old, new)?.1))
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.change(|table| table.append(key.as_bytes(), value))
    }

    fn delete(&self, key: &str) -> Result<bool, StoreError> {
        Ok(lock(&self.0.table).delete(key.as_bytes()))
    }

    fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        Ok(lock(&self.0.table).has_all(keys))
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool, StoreError> {
        let timeout = time_left(deadline_after(timeout));
        let Shared { table, changed } = &*self.0;
        let waited = changed.wait_timeout_while(lock(table), timeout, |table| !table.has_all(keys));
        Ok(waited.unwrap_or_else(PoisonError::into_inner).0.has_all(keys))
    }
}
