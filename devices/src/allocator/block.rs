//! Owned memory on a device.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use crate::DeviceId;
use crate::sys::{HUGE_PAGE, Pages};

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
        Self { device, start, len, untouched: AtomicBool::new(false), owner }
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
        Ok(Self { device: DeviceId::Cpu, start, len, untouched: AtomicBool::new(true), owner })
    }

    /// The device that holds the memory.
    #[inline]
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// The first byte, in the device's address space. Whoever writes host memory through it must
    /// leave the bytes initialised, since the block may be reused.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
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
}

impl Drop for Block {
    fn drop(&mut self) {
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
