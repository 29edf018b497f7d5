//! A device's allocator, as the `OrtAllocator` of one session.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rankwise_devices::{Block, Device, DeviceId, Error};

use super::Runtime;
use super::api::{self, Object};

const ALIGNMENT: usize = 64;
/// Some of the library's kernels read a little past the end, as its own allocator allows.
const OVERRUN_BYTES: usize = 32;

#[repr(C)]
pub(super) struct Bridge {
    version: u32,
    alloc: unsafe extern "C-unwind" fn(&Bridge, usize) -> *mut u8,
    free: extern "C" fn(&Bridge, *mut u8),
    info: extern "C" fn(&Bridge) -> Object,
    /// Functions of later versions, which are all optional.
    later: [usize; 12],
    runtime: &'static Runtime,
    pub(super) device: Device,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    live: HashMap<usize, Allocation>,
    refusal: Option<Error>,
}

struct Allocation {
    block: Block,
    /// `Some` while [`Bridge::reclaim`] waits for it, and then whether it has been freed.
    reclaimed: Option<bool>,
}

impl Bridge {
    pub(super) fn new(runtime: &'static Runtime, device: Device) -> Self {
        let (version, state) = (api::VERSION, Mutex::default());
        Self { version, alloc, free, info, later: [0; 12], runtime, device, state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Why an allocation failed, if one has since the last call.
    pub(super) fn take_refusal(&self) -> Option<Error> {
        self.state().refusal.take()
    }

    /// The block at `address`, with its contents, if `release` makes the library free it.
    /// `release` is not called unless such a block has been allocated.
    pub(super) fn reclaim(&self, address: usize, release: impl FnOnce()) -> Option<Block> {
        self.state().live.get_mut(&address)?.reclaimed = Some(false);
        release();
        let mut state = self.state();
        let was_freed = state.live.get_mut(&address)?.reclaimed.take()?;
        was_freed.then(|| state.live.remove(&address)).flatten().map(|allocation| allocation.block)
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8, Error> {
        let (allocator, bytes) = (self.device.allocator(), bytes.saturating_add(OVERRUN_BYTES));
        let failed = |reason| Error::AllocationFailed { device: DeviceId::Cpu, bytes, reason };
        let block = panic::catch_unwind(AssertUnwindSafe(|| allocator.allocate(bytes, ALIGNMENT)));
        let block = block.map_err(|_| failed("the allocator panicked".into()))??;
        let is_aligned = block.address().is_multiple_of(ALIGNMENT);
        if block.len() < bytes || !is_aligned || block.device() != DeviceId::Cpu {
            return Err(failed(format!("the allocator gave {block:?}")));
        }
        let start = block.as_ptr();
        self.state().live.insert(block.address(), Allocation { block, reclaimed: None });
        Ok(start)
    }
}

unsafe extern "C-unwind" fn alloc(bridge: &Bridge, bytes: usize) -> *mut u8 {
    match bridge.allocate(bytes) {
        Ok(start) => return start,
        Err(error) => bridge.state().refusal = Some(error),
    }
    // The library would write through a null pointer. It expects `std::bad_alloc`, which only C++
    // can throw, and does when asked for too much.
    if let Some(operator_new) = bridge.runtime.operator_new {
        // SAFETY: this frame holds nothing to drop, and the library catches the exception.
        unsafe { operator_new(isize::MAX as usize) };
    }
    ptr::null_mut()
}

extern "C" fn free(bridge: &Bridge, start: *mut u8) {
    let mut state = bridge.state();
    if let Some(Allocation { reclaimed: Some(was_freed), .. }) = state.live.get_mut(&start.addr()) {
        *was_freed = true;
    } else if let Some(allocation) = state.live.remove(&start.addr()) {
        drop(state);
        bridge.device.allocator().free(allocation.block);
    }
}

extern "C" fn info(bridge: &Bridge) -> Object {
    bridge.runtime.host_memory
}
