//! The transfers under way, and the unseen failures of those that streams have trusted.
//!
//! A stream goes on when an operation fails, and the program may then compute on what was left in
//! its buffers. Until it has been shown that failure, every group on which it makes a call fails too.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rankwise_devices::DeviceId;

use crate::health::{Health, Loss};
use crate::lock;

/// How long a call waits to learn how an operation that has ended on the device has turned out.
/// Only a rank that has yet to make that call can take so long, and it may be waiting for this one.
const VERDICT_LIMIT: Duration = Duration::from_secs(1);

pub(super) trait UnderWay: Send + Sync {
    fn health(&self) -> &Health;

    /// Whether a stream that trusted it has gone on.
    fn is_passed(&self) -> bool;

    /// Waits up to `limit` until it is over.
    fn await_verdict(&self, limit: Duration);
}

#[derive(Debug, Default)]
struct Contents {
    /// By their serial numbers, until they are over.
    transfers: BTreeMap<u64, Weak<dyn UnderWay>>,
    losses: Vec<Loss>,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    contents: Mutex<Contents>,
    has_entries: AtomicBool,
}

impl Ledger {
    fn edit<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> T {
        let mut contents = lock(&self.contents);
        let result = change(&mut contents);
        let is_empty = contents.transfers.is_empty() && contents.losses.is_empty();
        self.has_entries.store(!is_empty, Ordering::Release);
        result
    }

    #[inline]
    pub(super) fn has_entries(&self) -> bool {
        self.has_entries.load(Ordering::Acquire)
    }

    pub(super) fn enter(&self, serial: u64, transfer: Weak<dyn UnderWay>) {
        self.edit(|contents| contents.transfers.insert(serial, transfer));
    }

    pub(super) fn forget(&self, serial: u64) {
        self.edit(|contents| contents.transfers.remove(&serial));
    }

    /// Notes that a stream of `device` goes on after the failure of this group. The transfers from
    /// the serial number `since` on may have its output for their input, and so they fail too.
    #[cold]
    pub(crate) fn spoil(&self, health: &Health, device: DeviceId, since: u64) {
        if let Some(loss) = health.note_spoiled_stream() {
            crate::warn(format_args!("a stream of {device} has gone on with bad data: {loss}"));
            self.edit(|contents| contents.losses.push(loss));
            for (_, later) in self.within(since..) {
                self.for_each_loss(|loss| loss.pass_to(later.health()));
            }
        }
    }

    fn within(&self, serials: impl RangeBounds<u64>) -> Vec<(u64, Arc<dyn UnderWay>)> {
        let contents = lock(&self.contents);
        let transfers = contents.transfers.range(serials);
        transfers.filter_map(|(&serial, transfer)| Some((serial, transfer.upgrade()?))).collect()
    }

    /// Waits to learn the outcome of each transfer `before` this serial number whose stream has gone on.
    pub(super) fn settle(&self, before: u64) {
        let began = Instant::now();
        for (serial, transfer) in self.within(..before).into_iter().filter(|it| it.1.is_passed()) {
            transfer.await_verdict(VERDICT_LIMIT.saturating_sub(began.elapsed()));
            // No other call is to wait for it again.
            self.forget(serial);
        }
    }

    /// Gives `act` the losses that the program has not been shown.
    pub(super) fn for_each_loss(&self, act: impl FnMut(&mut Loss)) {
        self.edit(|contents| {
            contents.losses.retain(|loss| !loss.is_seen());
            contents.losses.iter_mut().for_each(act);
        });
    }

    /// Fails this group if the program may have used the output of a transfer `before` this serial
    /// number that has failed.
    pub(super) fn check(&self, health: &Health, before: u64) {
        self.settle(before);
        self.for_each_loss(|loss| loss.pass_to(health));
    }
}
