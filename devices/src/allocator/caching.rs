//! An allocator that reuses freed blocks.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex};

use super::{Allocator, Block, allocate_from, check_alignment};
use crate::stream::GpuEvent;
use crate::{DeviceId, Result, Stream, lock};

/// The smallest size class, and the least alignment, so that most blocks suit most requests.
const GRAIN: usize = 64;

/// Keeps freed blocks for reuse, up to a cap, beyond which the oldest go back.
///
/// A request that fits under the cap is rounded up by at most an eighth, so that similar sizes
/// share blocks. When memory runs out, the cache is emptied and the request tried again.
///
/// A block that a GPU stream may still be using goes only to that stream, so that reuse never makes
/// one stream wait for another.
pub struct CachingAllocator {
    inner: Arc<dyn Allocator>,
    cap_bytes: usize,
    /// The largest size class under the cap, so that a request is either rounded up or not kept.
    largest_block: usize,
    free_lists: Mutex<FreeLists>,
}

#[derive(Default)]
struct FreeLists {
    /// For each size class, blocks with the time at which they were freed, oldest first.
    classes: BTreeMap<usize, VecDeque<(u64, Block)>>,
    bytes: usize,
    clock: u64,
}

impl CachingAllocator {
    /// Takes memory from `inner`, and keeps at most `cap_bytes` of freed blocks.
    pub fn new(inner: Arc<dyn Allocator>, cap_bytes: usize) -> Self {
        let largest_block = cap_bytes - cap_bytes % class_step(cap_bytes);
        Self { inner, cap_bytes, largest_block, free_lists: Mutex::default() }
    }

    /// The size of the blocks that are waiting for reuse.
    pub fn cached_bytes(&self) -> usize {
        lock(&self.free_lists).bytes
    }

    /// Gives every waiting block back.
    pub fn clear(&self) {
        let free_lists = std::mem::take(&mut *lock(&self.free_lists));
        free_lists.classes.into_values().flatten().for_each(|(_, block)| self.inner.free(block));
    }

    fn obtain(&self, bytes: usize, alignment: usize, stream: Option<&Stream>) -> Result<Block> {
        check_alignment(alignment)?;
        let class = bytes.max(1).checked_next_multiple_of(class_step(bytes));
        let class = class.filter(|&class| class <= self.largest_block);
        let take = |class| lock(&self.free_lists).take(class, bytes, alignment, stream);
        if let Some(block) = class.and_then(take) {
            return Ok(block);
        }
        match allocate_from(&*self.inner, class.unwrap_or(bytes), alignment.max(GRAIN), stream) {
            Err(error) if error.is_out_of_memory() => {
                self.clear();
                let again =
                    |bytes, alignment| allocate_from(&*self.inner, bytes, alignment, stream);
                let rounded = class.and_then(|class| again(class, alignment.max(GRAIN)).ok());
                rounded.map_or_else(|| again(bytes, alignment), Ok)
            }
            outcome => outcome,
        }
    }
}

impl Allocator for CachingAllocator {
    fn device(&self) -> DeviceId {
        self.inner.device()
    }

    fn allocate(&self, bytes: usize, alignment: usize) -> Result<Block> {
        self.obtain(bytes, alignment, None)
    }

    fn allocate_on(&self, bytes: usize, alignment: usize, stream: &Stream) -> Result<Block> {
        self.obtain(bytes, alignment, Some(stream))
    }

    fn free(&self, block: Block) {
        if !(GRAIN..=self.largest_block).contains(&block.len()) || block.device() != self.device() {
            return self.inner.free(block);
        }
        let mut evicted = Vec::new();
        let mut free_lists = lock(&self.free_lists);
        while free_lists.bytes > self.cap_bytes - block.len() {
            evicted.extend(free_lists.take_oldest());
        }
        free_lists.put(block);
        drop(free_lists);
        evicted.into_iter().for_each(|block| self.inner.free(block));
    }
}

/// The distance between size classes near `bytes`: there are eight to each power of two.
fn class_step(bytes: usize) -> usize {
    (1 << bytes.max(1).ilog2() >> 3).max(GRAIN)
}

impl FreeLists {
    fn put(&mut self, block: Block) {
        let class = block.len() - block.len() % class_step(block.len());
        self.bytes += block.len();
        self.clock += 1;
        self.classes.entry(class).or_default().push_back((self.clock, block));
    }

    fn take(
        &mut self,
        class: usize,
        bytes: usize,
        alignment: usize,
        stream: Option<&Stream>,
    ) -> Option<Block> {
        let suits =
            |block: &Block| block.len() >= bytes && block.address().is_multiple_of(alignment);
        // A block that could not be rounded up, for want of memory, lies in the class below.
        let below = bytes - bytes % class_step(bytes);
        let found = |class| Some((class, choose(self.classes.get(&class)?, suits, stream)?));
        let (class, place) = found(class).or_else(|| (below < class).then(|| found(below))?)?;
        let list = self.classes.get_mut(&class)?;
        let (_, block) = list.remove(place)?;
        self.bytes -= block.len();
        Some(block)
    }

    fn take_oldest(&mut self) -> Option<Block> {
        let filled = self.classes.values_mut().filter(|list| !list.is_empty());
        let (_, block) = filled.min_by_key(|list| list[0].0)?.pop_front()?;
        self.bytes -= block.len();
        Some(block)
    }
}

/// Prefers the newest block that is known to be ready, which is likeliest to be in the processor's
/// caches. Failing that it asks the driver, but only about each GPU stream's oldest.
fn choose(
    list: &VecDeque<(u64, Block)>,
    suits: impl Fn(&Block) -> bool,
    stream: Option<&Stream>,
) -> Option<usize> {
    let ready =
        list.iter().rposition(|(_, block)| suits(block) && block.fence_for(stream).is_none());
    let mut busy = Vec::new();
    let mut has_ended = |fence: &dyn GpuEvent| {
        let is_first = !busy.contains(&fence.stream_id());
        busy.extend(is_first.then(|| fence.stream_id()));
        is_first && fence.is_completed()
    };
    let is_idle = |(_, block): &(_, Block)| {
        suits(block) && block.fence_for(stream).is_some_and(&mut has_ended)
    };
    ready.or_else(|| list.iter().position(is_idle))
}

impl Drop for CachingAllocator {
    fn drop(&mut self) {
        self.clear();
    }
}

impl fmt::Debug for CachingAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CachingAllocator")
            .field("inner", &self.inner)
            .field("cap_bytes", &self.cap_bytes)
            .field("cached_bytes", &self.cached_bytes())
            .finish()
    }
}
