//! Divides a long reduction among a rank's threads.
//!
//! Each share has an arena of its own, a *lane*, so threads wait only for their counterparts on other
//! ranks. Threads take lanes in ascending order. So the lowest unfinished lane is under way on every
//! rank, and ranks need not have as many threads as lanes, or as each other.

use std::iter::once;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{mem, thread};

use super::{SharedMemory, Stop};
use crate::carrier::Context;
use crate::cut::{Cut, LINE, within};
use crate::health::Pace;
use crate::lock;

/// A few threads already take all that a NUMA node's memory gives.
pub(crate) const MAX_LANES: usize = 8;
/// Of the tensor. Starting a thread costs about a tenth of this much work.
const MIN_LANE_BYTES: usize = 2 << 20;

type Work<'a> = &'a (dyn Fn(&mut SharedMemory, Range<usize>, &mut [u8]) -> Result<(), Stop> + Sync);

impl SharedMemory {
    /// How many lanes a tensor of `bytes` takes.
    #[inline]
    pub(super) fn lanes_for(&self, bytes: usize) -> usize {
        (bytes / MIN_LANE_BYTES).clamp(1, 1 + self.lanes.len())
    }

    /// Gives `work` each of `count` shares of `0..len`, with its lane and what it covers of `output`.
    /// All ranks are known to have made the same call.
    pub(super) fn in_lanes(
        &mut self,
        context: &Context<'_>,
        (count, len): (usize, usize),
        mut output: &mut [u8],
        work: Work<'_>,
    ) -> Result<(), Stop> {
        if count == 1 {
            return work(self, 0..len, output);
        }
        let (mut lanes, whole, pool) = (mem::take(&mut self.lanes), 0..output.len(), self.pool);
        let all = once(&mut *self).chain(&mut lanes).take(count);
        let shares = Mutex::new(all.enumerate().map(|(index, lane)| {
            let share = Cut::new(0..len, count, LINE).share(index);
            let covered = output.split_off_mut(..within(whole.clone(), &share).len());
            (lane, share, covered.unwrap_or_default())
        }));
        let (caller, unfinished, stop) =
            (thread::current(), AtomicUsize::new(count), OnceLock::new());
        let take_lanes = || {
            while let Some((lane, share, output)) = { lock(&shares).next() } {
                if stop.get().is_none() {
                    _ = work(lane, share, output).map_err(|error| stop.set(error));
                }
                unfinished.fetch_sub(1, Ordering::Relaxed);
                caller.unpark();
            }
            // Only the caller's thread may be able to see an interruption.
            let is_watching =
                context.health.is_interruptible() && thread::current().id() == caller.id();
            while is_watching && unfinished.load(Ordering::Relaxed) > 0 {
                thread::park_timeout(context.health.longest_sleep());
                if unfinished.load(Ordering::Relaxed) > 0 && context.health.check_interrupt() {
                    return;
                }
            }
        };
        match context.pace {
            // The other cores are busy with the computation that this runs beside.
            Pace::Background => take_lanes(),
            _ => pool(count, &take_lanes),
        }
        self.lanes = lanes;
        stop.into_inner().map_or(Ok(()), Err)
    }
}
