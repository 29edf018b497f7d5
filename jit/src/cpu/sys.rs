//! What depends on the processor or on Linux.
#![allow(unsafe_code)]

/// Runs `work`, which must be inlined to gain anything, with the best instructions at hand.
#[inline(always)]
pub fn vectorised(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(work) };
    }
    work();
}

/// How many cores this thread may run on, and how many it and the parent process may between them.
#[cfg(target_os = "linux")]
pub fn affinity() -> Option<(usize, usize)> {
    use rustix::thread::{CpuSet, sched_getaffinity};

    let own = sched_getaffinity(None).ok()?;
    let parent = sched_getaffinity(rustix::process::getppid()).unwrap_or(own);
    let either = (0..CpuSet::MAX_CPU).filter(|&core| own.is_set(core) || parent.is_set(core));
    Some((own.count() as usize, either.count()))
}

#[cfg(not(target_os = "linux"))]
pub fn affinity() -> Option<(usize, usize)> {
    None
}
