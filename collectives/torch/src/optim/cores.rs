//! Puts a rank's threads to work.

use std::sync::atomic::{AtomicUsize, Ordering};

use rankwise_devices::float_mode;

use crate::openmp;

/// The elements that a thread takes at a time.
pub(super) const BLOCK: usize = 16 << 10;
/// Starting a thread takes about as long as going through this many bytes of a tensor.
const BYTES_FOR_A_THREAD: usize = 256 << 10;

/// Calls `work` once with each number below `count`, which together go through `bytes`.
///
/// Denormals are kept, as in an all-reduce, so the bits don't depend on who takes which number.
pub(crate) fn share(count: usize, bytes: usize, threads: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&it| it < count);
    let run = || float_mode::standard(|| std::iter::from_fn(take).for_each(&work));
    match threads.min(count).min(bytes / BYTES_FOR_A_THREAD) {
        0 | 1 => run(),
        threads => openmp::pool()(threads, &run),
    }
}
