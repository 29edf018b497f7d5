//! PyTorch's store, whichever kind it is, as one of ours.

use std::fmt;
use std::time::Duration;

use rankwise_collectives::store::{Route, Store, StoreError, TcpStore};
use rankwise_transport::net::HostPort;

use crate::signals;

/// PyTorch has connected already, so this is only for an address that doesn't get through.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// `RwStoreCall`.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(super) enum Request {
    Set,
    Get,
    Add,
    CompareSet,
    Append,
    Delete,
    Check,
}

/// Takes a key and two values, and gives the reply or the reason for a failure.
pub(super) trait Call:
    Fn(Request, [&[u8]; 3]) -> Result<Vec<u8>, Vec<u8>> + Send + Sync
{
}

impl<F: Fn(Request, [&[u8]; 3]) -> Result<Vec<u8>, Vec<u8>> + Send + Sync> Call for F {}

pub(super) struct TorchStore<F> {
    call: F,
    route: Option<Route>,
}

impl<F: Call> TorchStore<F> {
    /// `host` is empty unless it is reached by TCP.
    pub(super) fn new(call: F, host: &str, port: u16) -> Self {
        let connect = |address| TcpStore::connect(&address, CONNECT_TIMEOUT).ok()?.route();
        Self { call, route: HostPort::new(host, port).ok().and_then(connect) }
    }

    fn call(&self, request: Request, key: &str, values: [&[u8]; 2]) -> Result<Vec<u8>, StoreError> {
        let reply = (self.call)(request, [key.as_bytes(), values[0], values[1]]);
        reply.map_err(|reason| StoreError::Other(String::from_utf8_lossy(&reason).into()))
    }

    fn number(&self, request: Request, key: &str, value: &[u8]) -> Result<i64, StoreError> {
        let reply = self.call(request, key, [value, b""])?;
        String::from_utf8_lossy(&reply).parse().map_err(|it| StoreError::Other(format!("{it}")))
    }
}

impl<F: Call> Store for TorchStore<F> {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.call(Request::Set, key, [value, b""]).map(drop)
    }

    /// PyTorch's `get` would wait for the key.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.check(&[key])?.then(|| self.call(Request::Get, key, [b"", b""])).transpose()
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
        self.number(Request::Add, key, delta.to_string().as_bytes())
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.call(Request::CompareSet, key, [old, new])
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.call(Request::Append, key, [value, b""]).map(drop)
    }

    fn delete(&self, key: &str) -> Result<bool, StoreError> {
        Ok(self.number(Request::Delete, key, b"")? != 0)
    }

    /// Waits poll this, since PyTorch's `wait` logs every timeout and holds up other users.
    fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        if signals::is_interrupted() {
            return Err(StoreError::Other("the wait was interrupted".into()));
        }
        keys.iter()
            .try_fold(true, |all, key| Ok(all && self.number(Request::Check, key, b"")? != 0))
    }

    fn route(&self) -> Option<Route> {
        self.route
    }
}

impl<F> fmt::Debug for TorchStore<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TorchStore").field("route", &self.route).finish_non_exhaustive()
    }
}
