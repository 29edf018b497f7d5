//! Where tensors' memory comes from.

#[allow(unsafe_code)]
mod block;
mod caching;
mod tracking;

use std::fmt::Debug;

pub use block::Block;
pub use caching::CachingAllocator;
pub use tracking::{AllocationStats, Leak, TrackingAllocator};

use crate::{DeviceId, Error, Result, Stream};

/// A source of one device's memory.
///
/// The trait is safe to implement, usually by wrapping another allocator: a [`Block`] owns its
/// memory, and tensors check the size, alignment and device of the block that they are given.
pub trait Allocator: Send + Sync + Debug {
    /// The device whose memory it gives out.
    fn device(&self) -> DeviceId;

    /// A block of at least `bytes` bytes, which may be 0, at a multiple of `alignment`. Its
    /// contents are unspecified.
    ///
    /// # Errors
    /// [`Error::BadAlignment`] unless `alignment` is a power of two, and
    /// [`Error::AllocationFailed`] if there is no memory.
    fn allocate(&self, bytes: usize, alignment: usize) -> Result<Block>;

    /// As [`allocate`](Self::allocate), for memory that `stream` will be the first to use.
    ///
    /// A cache can then give a block that this GPU stream has freed and may still be using. An
    /// allocator that wraps another should pass the stream on; if it does not, fewer are reused.
    ///
    /// # Errors
    /// As [`allocate`](Self::allocate).
    fn allocate_on(&self, bytes: usize, alignment: usize, stream: &Stream) -> Result<Block> {
        let _ = stream;
        self.allocate(bytes, alignment)
    }

    /// Takes a block back. One that came from another allocator does no harm.
    fn free(&self, block: Block);
}

/// Host memory from the system. Blocks of 2 MiB or more get huge pages where it allows them.
///
/// Linux grants more memory than it has, so a request that succeeds can still get the process
/// killed when the memory is written. [`TrackingAllocator::with_limit`] guards against that.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemAllocator;

impl Allocator for SystemAllocator {
    fn device(&self) -> DeviceId {
        DeviceId::Cpu
    }

    fn allocate(&self, bytes: usize, alignment: usize) -> Result<Block> {
        check_alignment(alignment)?;
        Block::from_system(bytes, alignment).map_err(|error| Error::AllocationFailed {
            device: DeviceId::Cpu,
            bytes,
            reason: error.to_string(),
        })
    }

    fn free(&self, block: Block) {
        drop(block);
    }
}

fn allocate_from(
    inner: &dyn Allocator,
    bytes: usize,
    alignment: usize,
    stream: Option<&Stream>,
) -> Result<Block> {
    match stream {
        Some(stream) => inner.allocate_on(bytes, alignment, stream),
        None => inner.allocate(bytes, alignment),
    }
}

pub(crate) fn check_alignment(alignment: usize) -> Result<()> {
    if alignment.is_power_of_two() { Ok(()) } else { Err(Error::BadAlignment { alignment }) }
}
