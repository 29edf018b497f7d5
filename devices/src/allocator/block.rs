//! Owned memory on a device.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use crate::stream::{GpuEvent, GpuStream};
use crate::sys::{HUGE_PAGE, Pages};
use crate::{DeviceId, Result, Stream};

/// Memory that an [`Allocator`](crate::Allocator) gave out.
///
/// Hand it back with [`free`](crate::Allocator::free). Dropping it also releases the memory, but
/// behind the allocator's back: it is not reused, and a tracking allocator lists it as leaked.
pub struct Block {
    device: DeviceId,
    start: NonNull<u8>,
    len: usize,
    /// The bytes are still the system's zeros, because no one has had a pointer to them.
    untouched: AtomicBool,
    is_pinned: bool,
    /// The end of a GPU's last use. It travels with the block, so that no allocator can lose it.
    fence: Option<Arc<dyn GpuEvent>>,
    owner: Owner,
}

enum Owner {
    Heap(Layout),
    Other { _releases_on_drop: Box<dyn Send + Sync> },
}

// SAFETY: a block is the only owner of its memory, which belongs to no thread.
unsafe impl Send for Block {}
// SAFETY: a shared reference gives only a raw pointer.
unsafe impl Sync for Block {}

impl Block {
    /// Wraps memory from elsewhere, for an allocator of your own. `owner` is dropped with the
    /// block, and should release the memory.
    ///
    /// # Safety
    /// Until `owner` is dropped, `start` points to `len` bytes on `device` that any thread may
    /// read and write, and that nothing else uses. Host memory must be initialised.
    pub unsafe fn from_raw(
        device: DeviceId,
        start: NonNull<u8>,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Block {
        let owner = Owner::Other { _releases_on_drop: Box::new(owner) };
        let untouched = AtomicBool::new(false);
        Self { device, start, len, untouched, is_pinned: false, fence: None, owner }
    }

    /// Marks host memory that every GPU can address.
    #[cfg(feature = "cuda")]
    pub(crate) fn pinned(mut self) -> Block {
        self.is_pinned = true;
        self
    }

    /// Zeroed host memory. Even an empty block has an address of its own.
    pub(super) fn from_system(len: usize, alignment: usize) -> io::Result<Block> {
        let layout = Layout::from_size_align(len.max(1), alignment);
        let layout = layout.map_err(|_| io::Error::other("more than the address space"))?;
        let (start, owner) = if len.max(alignment) >= HUGE_PAGE {
            let (pages, start) = Pages::map(layout.size(), alignment)?;
            (start, Owner::Other { _releases_on_drop: Box::new(pages) })
        } else {
            // SAFETY: the size is not 0.
            let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
            (start.ok_or(io::ErrorKind::OutOfMemory)?, Owner::Heap(layout))
        };
        let (device, untouched) = (DeviceId::Cpu, AtomicBool::new(true));
        Ok(Self { device, start, len, untouched, is_pinned: false, fence: None, owner })
    }

    /// The device that holds the memory.
    #[inline]
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// The first byte, in the device's address space. Whoever writes host memory through it must
    /// leave the bytes initialised, since the block may be reused.
    ///
    /// If a GPU may still be using the block for its last owner, this first waits for it.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.await_fence();
        self.touch().0.as_ptr()
    }

    /// The address of the first byte, which no other live block on the device has.
    #[inline]
    pub fn address(&self) -> usize {
        self.start.addr().get()
    }

    /// The size in bytes, which may be more than was asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte, and whether all bytes are known to be zero.
    #[inline]
    pub(crate) fn touch(&self) -> (NonNull<u8>, bool) {
        (self.start, self.untouched.swap(false, Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    /// What `stream`, or with `None` anyone, would have to wait for before using the block.
    #[inline]
    pub(super) fn fence_for(&self, stream: Option<&Stream>) -> Option<&dyn GpuEvent> {
        let fence = self.fence.as_deref()?;
        let gpu = stream.and_then(Stream::gpu).filter(|gpu| gpu.device() == self.device);
        gpu.is_none_or(|gpu| gpu.id() != fence.stream_id()).then_some(fence)
    }

    /// Puts the next user, `stream` or for host memory the caller, after the last.
    #[inline]
    pub(crate) fn claim(&mut self, stream: &Stream) -> Result<()> {
        let Some(fence) = &self.fence else { return Ok(()) };
        match stream.gpu().filter(|gpu| gpu.device() == self.device) {
            Some(gpu) if gpu.id() == fence.stream_id() => {}
            Some(gpu) => gpu.wait(&**fence)?,
            None => fence.synchronize()?,
        }
        self.fence = None;
        Ok(())
    }

    /// Frees a block that the work now queued on `gpu` may use. Returns the end of that work.
    pub(crate) fn free_after(
        mut self,
        gpu: &dyn GpuStream,
        free: impl FnOnce(Block),
    ) -> Option<Arc<dyn GpuEvent>> {
        let fence = gpu.record(false).ok();
        if fence.is_none() && gpu.synchronize().is_err() {
            // The device has failed, or is a parent process's: no one knows who uses the block.
            std::mem::forget(self);
            return None;
        }
        self.fence = fence.clone().or(self.fence.take());
        free(self);
        fence
    }

    #[inline]
    fn await_fence(&self) {
        if let Some(fence) = &self.fence {
            let _a_failed_device_has_stopped = fence.synchronize();
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.await_fence();
        if let Owner::Heap(layout) = self.owner {
            // SAFETY: `from_system` allocated it with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {:p} on {})", self.len, self.start, self.device)
    }
}
