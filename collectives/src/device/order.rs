//! The order of the transfers that share a device's queues, whichever groups they are of.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::ledger::Ledger;
use crate::lock;

/// The transfers that are neither committed nor over, in the order of their calls.
#[derive(Debug)]
pub(crate) struct Order<T> {
    transfers: Mutex<BTreeMap<u64, Weak<T>>>,
    serials: AtomicU64,
    pub(crate) ledger: Ledger,
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        let (transfers, serials, ledger) = Default::default();
        Self { transfers, serials, ledger }
    }
}

impl<T> Order<T> {
    /// Gives `transfer` the next serial number. No other gets one until `enter` has returned.
    pub(super) fn admit(&self, transfer: &Arc<T>, enter: impl FnOnce(u64)) {
        let mut transfers = lock(&self.transfers);
        let serial = self.serials.fetch_add(1, Ordering::Relaxed);
        transfers.insert(serial, Arc::downgrade(transfer));
        enter(serial);
    }

    pub(super) fn before(&self, serial: u64) -> Vec<Arc<T>> {
        lock(&self.transfers).range(..serial).filter_map(|(_, it)| it.upgrade()).collect()
    }

    pub(super) fn remove(&self, serial: u64) {
        lock(&self.transfers).remove(&serial);
    }
}
