//! Working memory that a thread keeps from call to call.

use std::cell::RefCell;
use std::thread::LocalKey;

use crate::{Error, Result};

/// More than this is given back after the call.
const MOST_BYTES_KEPT: usize = 64 << 20;
const CACHE_LINE: usize = 64;

/// A type whose values each thread keeps for their capacity.
pub(crate) trait Recycled: Default + 'static {
    const SPARES: &'static LocalKey<RefCell<Vec<Box<Self>>>>;

    fn is_worth_keeping(&self) -> bool {
        true
    }
}

/// Implements [`Recycled`], with any methods given.
macro_rules! recycled {
    ($type:ty $(, $($methods:tt)*)?) => {
        impl $crate::cpu::Recycled for $type {
            const SPARES: &'static std::thread::LocalKey<std::cell::RefCell<Vec<Box<Self>>>> = {
                thread_local!(static SPARES: std::cell::RefCell<Vec<Box<$type>>> = const { std::cell::RefCell::new(Vec::new()) });
                &SPARES
            };
            $($($methods)*)?
        }
    };
}
pub(crate) use recycled;

/// A value from this thread's spares, with whatever its last user left in it.
pub(crate) struct Lease<T: Recycled>(Option<Box<T>>);

impl<T: Recycled> Lease<T> {
    pub fn new() -> Self {
        let kept = T::SPARES.try_with(|spares| spares.borrow_mut().pop());
        Self(Some(kept.ok().flatten().unwrap_or_default()))
    }

    pub fn get(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}

impl<T: Recycled> Drop for Lease<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take().filter(|value| value.is_worth_keeping()) {
            let _ = T::SPARES.try_with(|spares| spares.borrow_mut().push(value));
        }
    }
}

/// Initialised memory, to be cut into equal [`Buffers`].
#[derive(Default)]
pub(super) struct Arena(Vec<u64>);

recycled!(
    Arena,
    fn is_worth_keeping(&self) -> bool {
        self.0.len() <= MOST_BYTES_KEPT / 8
    }
);

impl Arena {
    /// For each pair, that many buffers of that many 64-bit words. They last until the
    /// arena is next used.
    #[inline]
    pub fn cut<const N: usize>(&mut self, wanted: [(usize, usize); N]) -> Result<[Buffers; N]> {
        // The extra line keeps buffers of equal size from competing for the same cache sets.
        let pitch = |elements: usize| (elements.div_ceil(8) + 1).saturating_mul(CACHE_LINE);
        let sizes = wanted.map(|(count, elements)| count.saturating_mul(pitch(elements)));
        let bytes = sizes.into_iter().fold(CACHE_LINE, usize::saturating_add);
        if self.0.len() < bytes / 8 {
            self.0 = Vec::new();
            self.0.try_reserve_exact(bytes / 8).map_err(|_| Error::OutOfMemory { bytes })?;
            self.0.resize(bytes / 8, 0);
        }
        let start = self.0.as_mut_ptr().cast::<u8>();
        let mut next = start.wrapping_add(start.addr().wrapping_neg() % CACHE_LINE);
        Ok(std::array::from_fn(|index| {
            let first = next;
            next = next.wrapping_add(sizes[index]);
            Buffers { first, pitch: pitch(wanted[index].1) }
        }))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Buffers {
    first: *mut u8,
    pitch: usize,
}

impl Buffers {
    pub fn get(self, index: usize) -> *mut u8 {
        self.first.wrapping_add(index * self.pitch)
    }
}
