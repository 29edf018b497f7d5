//! The primitives that hold every memory ordering of the shared-memory protocols.
//!
//! The model-checking test compiles this same file against loom's atomics.

use super::atomic::{AtomicU32, AtomicU64, Ordering, fence};

/// A number with one writer, which publishes everything that writer did before.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Signal(AtomicU64);

impl Signal {
    #[inline]
    pub(crate) fn publish(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    #[inline]
    pub(crate) fn read(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// Counts those who come to a node of a tree. The last of them sees what all did before.
///
/// The low half counts arrivals, and the high half those that brought `false`.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    /// Tells the last of `expected` whether all brought `true`, and the others nothing. Nobody may come
    /// again before hearing from that one.
    #[inline]
    pub(crate) fn arrive(&self, expected: usize, brought: bool) -> Option<bool> {
        let added = 1 | u64::from(!brought) << 32;
        let count = self.0.fetch_add(added, Ordering::AcqRel).wrapping_add(added);
        (count as u32 as usize == expected).then(|| {
            self.0.store(0, Ordering::Relaxed);
            count >> 32 == 0
        })
    }
}

/// Lets a waiter sleep without missing a [`Signal`], at no system call while nobody sleeps.
///
/// The low bit says that somebody may be asleep; the other bits count wake-ups.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Bell(pub(crate) AtomicU32);

impl Bell {
    /// Announces a sleeper, who must look once more and then sleep only while the bell holds the
    /// returned value.
    pub(crate) fn listen(&self) -> u32 {
        let value = self.0.fetch_or(1, Ordering::Relaxed) | 1;
        fence(Ordering::SeqCst);
        value
    }

    /// Called after a change that a sleeper may wait for. True if the caller must wake sleepers.
    #[inline]
    pub(crate) fn ring(&self) -> bool {
        fence(Ordering::SeqCst);
        let value = self.0.load(Ordering::Relaxed);
        // If the exchange fails, another ringer won it and does the waking.
        value & 1 == 1
            && (self.0)
                .compare_exchange(
                    value,
                    value.wrapping_add(1),
                    Ordering::Relaxed,
                    Ordering::Relaxed,
                )
                .is_ok()
    }
}
