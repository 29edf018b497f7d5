//! The processor's floating-point mode, which a program may have changed for its own arithmetic.
#![allow(unsafe_code)]

use std::hint::black_box;

/// Runs `work` with denormals kept and rounding to nearest. Threads that it starts inherit that.
#[inline]
pub fn standard<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(u64);

    impl Drop for Restore {
        fn drop(&mut self) {
            register::write(self.0);
        }
    }

    let found = register::read();
    let _restore = (found & register::CHANGES != 0).then(|| {
        register::write(found & !register::CHANGES);
        Restore(found)
    });
    // Rust takes the mode for a constant, and might move arithmetic across the change.
    black_box(black_box(work)())
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR's bits for flush-to-zero, the rounding direction and denormals-are-zero.
    pub const CHANGES: u64 = 1 << 15 | 3 << 13 | 1 << 6;

    #[inline]
    pub fn read() -> u64 {
        let mut mode = 0u32;
        // SAFETY: it writes the four bytes of `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode.into()
    }

    pub fn write(mode: u64) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(mode as u32), options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR's bits for flush-to-zero, the rounding direction and the flushing of `f16`.
    pub const CHANGES: u64 = 1 << 24 | 3 << 22 | 1 << 19;

    #[inline]
    pub fn read() -> u64 {
        let mode;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn write(mode: u64) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const CHANGES: u64 = u64::MAX;

    pub fn read() -> u64 {
        0
    }

    pub fn write(_: u64) {}
}
