//! PyTorch's store, whichever kind it is, as one of ours.

use std::time::{Duration, Instant};

use pyo3::call::PyCallArgs;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::prelude::*;
use rankwise_collectives::store::{Route, Store, StoreError};

use crate::signals;

const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct TorchStore {
    pub(crate) store: Py<PyAny>,
    pub(crate) route: Option<Route>,
}

impl TorchStore {
    fn call<T>(&self, method: &str, args: impl for<'py> PyCallArgs<'py>) -> Result<T, StoreError>
    where
        T: for<'py> FromPyObjectOwned<'py>,
    {
        Python::attach(|py| {
            let result = self.store.bind(py).call_method1(method, args);
            let result = result.and_then(|value| value.extract().map_err(Into::into));
            result.map_err(|error| StoreError::Other(error.to_string()))
        })
    }
}

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.call::<Py<PyAny>>("set", (key, value)).map(drop)
    }

    /// PyTorch's `get` would wait for the key.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.check(&[key])?.then(|| self.call("get", (key,))).transpose()
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
        self.call("add", (key, delta))
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.call("compare_set", (key, old, new))
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.call::<Py<PyAny>>("append", (key, value)).map(drop)
    }

    fn delete(&self, key: &str) -> Result<bool, StoreError> {
        self.call("delete_key", (key,))
    }

    fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        self.call("check", (keys,))
    }

    /// Polls, since PyTorch's `wait` logs every timeout and holds up other users of the store.
    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool, StoreError> {
        let start = Instant::now();
        loop {
            if signals::is_interrupted() {
                return Err(StoreError::Other("the wait was interrupted".into()));
            }
            if self.check(keys)? {
                return Ok(true);
            }
            let waited = start.elapsed();
            let Some(left) = timeout.checked_sub(waited) else { return Ok(false) };
            std::thread::sleep((waited / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).min(left));
        }
    }

    fn route(&self) -> Option<Route> {
        self.route
    }
}
