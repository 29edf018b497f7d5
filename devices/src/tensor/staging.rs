//! Moves bytes between a GPU and any host memory, in pieces, through pinned memory of our own.
//!
//! The driver does not promise when it is done with a caller's memory, so it never gets to see it.

use std::slice;
use std::sync::Arc;

use crate::device::usual_allocator;
use crate::stream::{GpuEvent, GpuStream};
use crate::view::repair_bools;
use crate::{Block, Result};

/// Large enough for the bus's full speed, and small enough to stay in the processor's cache.
const PIECE_BYTES: usize = 4 << 20;

/// Pinned memory that goes back to the cache in the stream's order.
struct Piece<'a> {
    gpu: &'a dyn GpuStream,
    start: *mut u8,
    block: Option<Block>,
}

impl<'a> Piece<'a> {
    fn new(gpu: &'a dyn GpuStream, bytes: usize) -> Result<Self> {
        let block = usual_allocator(gpu.device(), true).allocate(bytes, 1)?;
        Ok(Self { gpu, start: block.as_ptr(), block: Some(block) })
    }

    fn free(&mut self) -> Option<Arc<dyn GpuEvent>> {
        self.block
            .take()?
            .free_after(self.gpu, |block| usual_allocator(self.gpu.device(), true).free(block))
    }
}

impl Drop for Piece<'_> {
    fn drop(&mut self) {
        self.free();
    }
}

/// Queues the copy. `source` is no longer needed when it returns.
///
/// # Safety
/// In the stream's order, `target` has that many bytes on its device that no one else uses.
pub(super) unsafe fn upload(gpu: &dyn GpuStream, target: *mut u8, source: &[u8]) -> Result<()> {
    for (index, part) in source.chunks(PIECE_BYTES).enumerate() {
        let mut piece = Piece::new(gpu, part.len())?;
        // SAFETY: the piece is long enough, is idle, and is not reused before the copy has ended.
        unsafe {
            piece.start.copy_from_nonoverlapping(part.as_ptr(), part.len());
            gpu.copy(target.wrapping_add(index * PIECE_BYTES), piece.start, part.len())?;
        }
        piece.free().map_or(Ok(()), |end| gpu.throttle(part.len(), end))?;
    }
    Ok(())
}

/// Copies, and waits. With `are_bools`, only 0 and 1 reach `target`.
///
/// # Safety
/// In the stream's order, `source` has that many bytes on its device that no one writes.
pub(super) unsafe fn download(
    gpu: &dyn GpuStream,
    target: &mut [u8],
    source: *const u8,
    are_bools: bool,
) -> Result<()> {
    let mut parts = target.chunks_mut(PIECE_BYTES).enumerate();
    let mut request = || {
        let queue = |(index, part): (usize, _)| {
            let part: &mut [u8] = part;
            let piece = Piece::new(gpu, part.len())?;
            // SAFETY: the piece is long enough, is idle, and is not reused before the copy has ended.
            unsafe { gpu.copy(piece.start, source.wrapping_add(index * PIECE_BYTES), part.len())? };
            gpu.record(false).map(|arrival| (part, piece, arrival))
        };
        parts.next().map(queue).transpose()
    };
    let mut next = request()?;
    while let Some((part, mut piece, arrival)) = next {
        next = request()?;
        arrival.synchronize()?;
        // SAFETY: initialised memory of the piece, with which the GPU is done.
        let arrived = unsafe { slice::from_raw_parts_mut(piece.start, part.len()) };
        if are_bools {
            repair_bools(arrived);
        }
        part.copy_from_slice(arrived);
        piece
            .block
            .take()
            .into_iter()
            .for_each(|idle| usual_allocator(gpu.device(), true).free(idle));
    }
    Ok(())
}
