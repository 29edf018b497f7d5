//! What every store does.

use std::fmt::Debug;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::error::StoreError;
use crate::net::{Backoff, deadline_after};

/// The two ends of a connection to a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// This host's address, which others who reach the store can probably reach too.
    pub local: IpAddr,
    /// The store's address.
    pub remote: IpAddr,
}

/// A map from text to bytes, with the meaning of PyTorch's `Store`. Each call that names one key
/// is atomic, and its effect is visible to everyone once it returns.
pub trait Store: Send + Sync + Debug {
    /// Creates or replaces a value.
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError>;

    /// Reads a value, without waiting for it.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Adds to a counter, kept as decimal text, and returns the total. An absent key counts as 0.
    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError>;

    /// Stores `desired` if the value is `expected`, where an absent key counts as empty.
    ///
    /// Returns the value that is there afterwards. As in PyTorch, if the key stays absent the
    /// result is `expected`.
    fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Vec<u8>, StoreError>;

    /// Adds bytes to the end of a value, creating it if it is absent.
    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError>;

    /// Removes a key, and says whether it was there.
    fn delete(&self, key: &str) -> Result<bool, StoreError>;

    /// Whether all of `keys` exist.
    fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        for key in keys {
            if self.get(key)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits until all of `keys` exist, and returns false if `timeout` passes first.
    /// The provided form polls [`check`](Self::check).
    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool, StoreError> {
        let deadline = deadline_after(timeout);
        let mut backoff = Backoff::new(Duration::from_micros(500), Duration::from_millis(100));
        while !self.check(keys)? {
            if !backoff.pause(deadline) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// How this process reaches the store, if it does so over a network.
    fn route(&self) -> Option<Route> {
        None
    }
}

macro_rules! forward_store {
    ($($pointer:ty),*) => {$(
        impl<S: Store + ?Sized> Store for $pointer {
            fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
                (**self).set(key, value)
            }
            fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
                (**self).get(key)
            }
            fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
                (**self).add(key, delta)
            }
            fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
                (**self).compare_set(key, old, new)
            }
            fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
                (**self).append(key, value)
            }
            fn delete(&self, key: &str) -> Result<bool, StoreError> {
                (**self).delete(key)
            }
            fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
                (**self).check(keys)
            }
            fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool, StoreError> {
                (**self).wait(keys, timeout)
            }
            fn route(&self) -> Option<Route> {
                (**self).route()
            }
        }
    )*};
}

forward_store!(&S, Box<S>, Arc<S>);
