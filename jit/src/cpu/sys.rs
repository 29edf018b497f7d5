//! What depends on the processor.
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
