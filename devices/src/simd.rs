//! Compiles a loop a second time, for wider vectors than every x86-64 has.
#![allow(unsafe_code)]

/// Calls `work`, which must be `#[inline(always)]` down to its loops. Its results have the same bits
/// either way.
#[inline(always)]
pub fn widest<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(work) };
    }
    work()
}
