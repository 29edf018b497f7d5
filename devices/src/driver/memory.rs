//! A GPU's memory, and pinned host memory.

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};

use super::api::{OUT_OF_MEMORY, call};
use super::card::{Card, cards};
use crate::allocator::check_alignment;
use crate::stream::Word;
use crate::{Allocator, Block, CachingAllocator, DeviceId, Error, Result, Stream};

/// The driver aligns every allocation at least so.
const DRIVER_ALIGNMENT: usize = 256;
const PINNED_CACHE_BYTES: usize = 4 << 30;

/// A cache over the driver, whose own calls take long and wait for the whole GPU.
#[derive(Debug)]
pub(crate) struct Pool {
    card: &'static Card,
    cache: CachingAllocator,
}

/// The pool of a GPU's own memory, or of the host memory that is pinned for it.
pub(crate) fn pool(device: DeviceId, is_pinned: bool) -> Option<&'static Arc<Pool>> {
    static POOLS: OnceLock<Vec<[Arc<Pool>; 2]>> = OnceLock::new();
    let DeviceId::Cuda(ordinal) = device else { return None };
    let of_card = |card: &'static Card| {
        // A GPU's own memory has no cap, since giving any of it back waits for the whole GPU.
        [(false, usize::MAX), (true, PINNED_CACHE_BYTES)].map(|(is_pinned, cap)| {
            let cache = CachingAllocator::new(Arc::new(Source { card, is_pinned }), cap);
            Arc::new(Pool { card, cache })
        })
    };
    let pools = POOLS.get_or_init(|| cards().unwrap_or_default().iter().map(of_card).collect());
    Some(&pools.get(ordinal as usize)?[usize::from(is_pinned)])
}

impl Card {
    /// How much of its memory the default allocator keeps for reuse.
    pub fn cached_bytes(&self) -> usize {
        pool(self.id(), false).map_or(0, |pool| pool.cache.cached_bytes())
    }

    /// Gives that memory, and the pinned memory that is kept, back to the driver, so that other
    /// libraries can have it. It waits for the GPU.
    pub fn empty_cache(&self) {
        [false, true]
            .iter()
            .filter_map(|&pinned| pool(self.id(), pinned))
            .for_each(|it| it.cache.clear());
    }
}

/// A forked child has none of the cached memory, not even the pinned.
impl Allocator for Pool {
    fn device(&self) -> DeviceId {
        self.cache.device()
    }

    fn allocate(&self, bytes: usize, alignment: usize) -> Result<Block> {
        self.card.require_unforked()?;
        self.cache.allocate(bytes, alignment)
    }

    fn allocate_on(&self, bytes: usize, alignment: usize, stream: &Stream) -> Result<Block> {
        self.card.require_unforked()?;
        self.cache.allocate_on(bytes, alignment, stream)
    }

    fn free(&self, block: Block) {
        // Another allocator's host block must not come out again as if it were pinned.
        let is_foreign = block.device() == DeviceId::Cpu && !block.is_pinned();
        if !is_foreign && self.card.require_unforked().is_ok() {
            self.cache.free(block);
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Source {
    card: &'static Card,
    is_pinned: bool,
}

impl Source {
    fn obtain(self, bytes: usize) -> Result<Allocation> {
        let (_entered, driver) = (self.card.enter()?, self.card.driver);
        let (mut host, mut device) = (ptr::null_mut(), 0);
        // SAFETY: valid places. Pinned memory is host memory of that size, and must be initialised.
        let address = unsafe {
            if self.is_pinned {
                // Not write-combined, which the processor reads very slowly.
                let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
                call!(driver, cuMemHostAlloc(&mut host, bytes, flags))?;
                host.cast::<u8>().write_bytes(0, bytes);
                host.expose_provenance()
            } else {
                call!(driver, cuMemAlloc_v2(&mut device, bytes))?;
                device as usize
            }
        };
        Ok(Allocation { source: self, address })
    }
}

impl Allocator for Source {
    fn device(&self) -> DeviceId {
        if self.is_pinned { DeviceId::Cpu } else { self.card.id() }
    }

    fn allocate(&self, bytes: usize, alignment: usize) -> Result<Block> {
        check_alignment(alignment)?;
        let device = self.device();
        let failed = |reason| Error::AllocationFailed { device, bytes, reason };
        let padding = if alignment > DRIVER_ALIGNMENT { alignment } else { 0 };
        let limit = if self.is_pinned { isize::MAX as usize } else { self.card.memory_bytes() };
        let padded = bytes.max(1).checked_add(padding).filter(|&padded| padded <= limit);
        let padded = padded.ok_or_else(|| failed(format!("there are {limit} bytes in all")))?;
        let allocation = self.obtain(padded).map_err(|error| match error {
            Error::Cuda { code: OUT_OF_MEMORY, .. } => failed(error.to_string()),
            other => other,
        })?;
        let offset = allocation.address.wrapping_neg() % alignment;
        let start = NonNull::new(ptr::with_exposed_provenance_mut(allocation.address + offset));
        let start = start.filter(|_| offset <= padding);
        let start = start.ok_or_else(|| failed("the driver's address is not aligned".into()))?;
        // SAFETY: that many bytes of the allocation, which is no one else's.
        let block = unsafe { Block::from_raw(device, start, bytes, allocation) };
        Ok(if self.is_pinned { block.pinned() } else { block })
    }

    fn free(&self, block: Block) {
        drop(block);
    }
}

struct Allocation {
    source: Source,
    address: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Source { card, is_pinned } = self.source;
        let Ok(_entered) = card.enter() else { return };
        // SAFETY: the driver gave this address, and its block has waited for the last user. It
        // fails only if the device has, or the process is ending.
        unsafe {
            if is_pinned {
                (card.driver.cuMemFreeHost)(ptr::with_exposed_provenance_mut(self.address));
            } else {
                (card.driver.cuMemFree_v2)(self.address as u64);
            }
        }
    }
}

/// A pinned block that is used as one number, and then goes back to its pool.
struct PinnedWord {
    address: usize,
    block: Option<Block>,
    pool: &'static Pool,
}

pub(super) fn pinned_word(card: &Card) -> Result<Word> {
    let pool = pool(card.id(), true).ok_or(Error::NoStream { device: card.id() })?;
    let block = pool.allocate(size_of::<AtomicU32>(), align_of::<AtomicU32>())?;
    let word = PinnedWord { address: block.as_ptr().expose_provenance(), block: Some(block), pool };
    word.store(0, Ordering::Relaxed);
    Ok(Arc::new(word))
}

impl Deref for PinnedWord {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        // SAFETY: an aligned `u32` in the block, which is used as nothing else. GPUs access it whole.
        unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(self.address)) }
    }
}

impl Drop for PinnedWord {
    fn drop(&mut self) {
        self.block.take().into_iter().for_each(|block| self.pool.free(block));
    }
}
