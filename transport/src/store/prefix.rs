//! A part of another store.

use std::time::Duration;

use super::{Route, Store, StoreError};

/// Keeps `key` as `prefix/key` in another store, as PyTorch's `PrefixStore` does.
#[derive(Clone, Debug)]
pub struct PrefixStore<S> {
    prefix: String,
    inner: S,
}

impl<S: Store> PrefixStore<S> {
    /// Wraps a store, a reference to one, or a `Box` or `Arc` of one.
    pub fn new(prefix: impl Into<String>, inner: S) -> Self {
        Self { prefix: prefix.into(), inner }
    }

    fn full(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }

    fn with_full<T>(&self, keys: &[&str], call: impl FnOnce(&[&str]) -> T) -> T {
        let keys: Vec<String> = keys.iter().map(|key| self.full(key)).collect();
        call(&keys.iter().map(String::as_str).collect::<Vec<_>>())
    }
}

impl<S: Store> Store for PrefixStore<S> {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.inner.set(&self.full(key), value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.inner.get(&self.full(key))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
        self.inner.add(&self.full(key), delta)
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.inner.compare_set(&self.full(key), old, new)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.inner.append(&self.full(key), value)
    }

    fn delete(&self, key: &str) -> Result<bool, StoreError> {
        self.inner.delete(&self.full(key))
    }

    fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        self.with_full(keys, |keys| self.inner.check(keys))
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool, StoreError> {
        self.with_full(keys, |keys| self.inner.wait(keys, timeout))
    }

    fn route(&self) -> Option<Route> {
        self.inner.route()
    }
}
