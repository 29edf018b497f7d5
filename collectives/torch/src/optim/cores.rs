//! Puts a rank's threads, and their widest vectors, to work.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// The elements that a thread takes at a time.
pub(super) const BLOCK: usize = 16 << 10;
/// Starting a thread takes about as long as going through this many bytes of a tensor.
const BYTES_FOR_A_THREAD: usize = 256 << 10;

/// Calls `work` once with each number below `count`, which together go through `bytes`.
pub(super) fn share(count: usize, bytes: usize, threads: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&it| it < count);
    let run = || std::iter::from_fn(take).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..threads.min(count).min(bytes / BYTES_FOR_A_THREAD) {
            let _the_others_take_its_part = thread::Builder::new().spawn_scoped(scope, run);
        }
        run();
    });
}

/// Runs `work`, which must be inlined to gain anything. Its results have the same bits either way.
#[inline(always)]
pub(super) fn with_widest_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the CPU has it.
        return unsafe { with_avx2(work) };
    }
    work()
}
