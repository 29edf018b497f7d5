//! The method of timing. The MPI and PyTorch benchmarks that rankwise is compared with follow it
//! too, so a change here makes their figures incomparable.

use std::time::Instant;

use rankwise_collectives::{Error, ProcessGroup, ReduceOp};

const WARM_UP_CALLS: usize = 4;
pub const BATCHES: usize = 7;
pub const BATCH_SECONDS: f64 = 0.03;
/// A call that does nothing can take less time than the clock resolves.
const SHORTEST_CALL_SECONDS: f64 = 1e-9;

/// Makes the given number of calls, back to back.
pub type Repeat<'a> = dyn FnMut(usize) -> Result<(), Error> + 'a;

/// Seconds a call, in the median batch. Every rank must call this, and all get the same figure.
pub fn median_seconds(group: &ProcessGroup, repeat: &mut Repeat<'_>) -> Result<f64, Error> {
    batch(group, repeat, WARM_UP_CALLS)?;
    let calls = (2.0 + BATCH_SECONDS / batch(group, repeat, WARM_UP_CALLS)?) as usize;
    let mut batches = [0.0; BATCHES];
    for seconds in &mut batches {
        *seconds = batch(group, repeat, calls)?;
    }
    batches.sort_by(f64::total_cmp);
    Ok(batches[BATCHES / 2])
}

/// Seconds a call on the slowest rank.
fn batch(group: &ProcessGroup, repeat: &mut Repeat<'_>, calls: usize) -> Result<f64, Error> {
    group.barrier()?;
    let start = Instant::now();
    repeat(calls)?;
    let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
    group.all_reduce(&mut seconds, ReduceOp::Max)?;
    Ok(seconds[0].max(SHORTEST_CALL_SECONDS))
}
