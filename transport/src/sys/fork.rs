//! Keeps a forked child from holding its parent's sockets open.
//!
//! A peer learns of a death when the dead rank's sockets close. A child that inherited them, such
//! as a data loader, would hide that, so `fork` swaps each registered descriptor for `/dev/null`.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// One bit for each of the 2^20 descriptors that Linux allows a process by default.
static REGISTERED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Remembers which process made a value, without a system call.
#[derive(Clone, Copy, Debug)]
pub struct Birth(u32);

impl Birth {
    /// Marks the calling process.
    pub fn now() -> Self {
        install();
        Self(FORKS.load(Relaxed))
    }

    /// Whether the caller is a forked child of the process that was marked.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

pub(crate) fn register(fd: RawFd) {
    install();
    let index = fd as usize / 64;
    if let Some(word) = REGISTERED.get(index) {
        WORDS_IN_USE.fetch_max(index + 1, Relaxed);
        word.fetch_or(1 << (fd % 64), Relaxed);
    }
}

pub(crate) fn unregister(fd: RawFd) {
    if let Some(word) = REGISTERED.get(fd as usize / 64) {
        word.fetch_and(!(1 << (fd % 64)), Relaxed);
    }
}

fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handler only uses atomics and async-signal-safe calls.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    // SAFETY: the path is a C string.
    let null = unsafe { libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) };
    if null < 0 {
        return;
    }
    for (index, word) in REGISTERED[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for fd in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| (index * 64 + bit) as RawFd)
        {
            // SAFETY: `fd` belongs to this crate. It stays open, so its owner may still close it.
            unsafe {
                libc::dup2(null, fd);
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
    }
    // SAFETY: opened above and not shared.
    unsafe { libc::close(null) };
}
