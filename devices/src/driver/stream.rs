//! The driver's streams.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype, CUstream, CUstream_flags};

use super::api::{INVALID_VALUE, call};
use super::event::{Kind, Recorded};
use super::{Card, Current, memory};
use crate::stream::{GpuEvent, GpuStream, Rows, Word};
use crate::{DeviceId, Error, Result, Stream, lock};

/// How much staging the uploads queued on one stream may hold.
const MAX_STAGED_BYTES: usize = 64 << 20;
/// The least that an upload counts for, which bounds their number.
const MIN_STAGED_BYTES: usize = 64 << 10;
/// `CU_STREAM_PER_THREAD`, which names another stream on each thread.
const PER_THREAD: usize = 2;

pub(crate) struct Handle {
    card: &'static Card,
    stream: CUstream,
    id: u64,
    /// Whoever else destroys the stream.
    owner: Option<Box<dyn Send + Sync>>,
    staged: Mutex<Staged>,
}

/// The latest uploads, oldest first, with their sizes.
#[derive(Default)]
struct Staged {
    uploads: VecDeque<(usize, Arc<dyn GpuEvent>)>,
    bytes: usize,
}

// SAFETY: the driver's handles belong to no thread, and its calls may be made from any.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// A stream that does not wait for the legacy default stream.
    pub(super) fn create(card: &'static Card) -> Result<Self> {
        let (_entered, mut stream) = (card.enter()?, ptr::null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: a valid place. The stream is then ours.
        unsafe {
            call!(card.driver, cuStreamCreate(&mut stream, flags))?;
            Self::adopt(card, stream, None)
        }
    }

    /// # Safety
    /// `stream` lives as long as the result. With no `owner`, no one else destroys it.
    pub(crate) unsafe fn adopt(
        card: &'static Card,
        stream: CUstream,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Result<Self> {
        let mut handle = Self { card, stream, id: 0, owner, staged: Mutex::default() };
        let (_entered, mut context) = (card.enter()?, card.context()?);
        if handle.is_capturing().unwrap_or(false) {
            // The driver may refuse to describe such a stream, which would also spoil the capture.
            static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 63);
            handle.id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        } else {
            // SAFETY: a live stream, and valid places.
            unsafe {
                call!(card.driver, cuStreamGetCtx(stream, &mut context))?;
                call!(card.driver, cuStreamGetId(stream, &mut handle.id))?;
            }
        }
        let reason = if stream.addr() == PER_THREAD {
            "CUDA's per-thread stream is another on each thread, so it can order no memory"
        } else if context != card.context()? {
            "the stream does not belong to this device's primary CUDA context"
        } else {
            return Ok(handle);
        };
        Err(Error::DeviceUnavailable { device: card.id(), reason: reason.into() })
    }
}

/// Calls a function whose last parameter is the stream, in its context.
macro_rules! queue {
    ($handle:ident, $name:ident($($argument:expr),*)) => {{
        let _entered = $handle.card.enter()?;
        call!($handle.card.driver, $name($($argument,)* $handle.stream))
    }};
}

/// Under unified addressing, pinned memory has one address on the host and on every GPU.
fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

impl GpuStream for Handle {
    fn device(&self) -> DeviceId {
        self.card.id()
    }

    fn uuid(&self) -> [u8; 16] {
        self.card.uuid()
    }

    fn id(&self) -> u64 {
        self.id
    }

    fn handle(&self) -> *mut c_void {
        self.stream.cast()
    }

    fn is_capturing(&self) -> Result<bool> {
        let (_entered, mut status) = (self.card.enter()?, 0);
        // SAFETY: a live stream, and a valid place.
        unsafe { call!(self.card.driver, cuStreamIsCapturing(self.stream, &mut status)) }?;
        Ok(status != 0)
    }

    fn pinned_word(&self) -> Result<Word> {
        memory::pinned_word(self.card)
    }

    fn record(&self, sleeps: bool) -> Result<Arc<dyn GpuEvent>> {
        let kind = if sleeps { Kind::Blocking } else { Kind::Plain };
        Ok(Arc::new(Recorded::new(&Current::on(self.card, self)?, kind)?))
    }

    fn wait(&self, event: &dyn GpuEvent) -> Result<()> {
        let _entered = self.card.enter()?;
        // SAFETY: live handles. The event may be of another device.
        unsafe { call!(self.card.driver, cuStreamWaitEvent(self.stream, event.handle().cast(), 0)) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: a live stream.
        unsafe { queue!(self, cuStreamSynchronize()) }
    }

    fn throttle(&self, bytes: usize, end: Arc<dyn GpuEvent>) -> Result<()> {
        let (mut staged, mut overdue) = (lock(&self.staged), None);
        staged.uploads.push_back((bytes.max(MIN_STAGED_BYTES), end));
        staged.bytes += bytes.max(MIN_STAGED_BYTES);
        while staged.bytes > MAX_STAGED_BYTES
            && let Some((bytes, end)) = staged.uploads.pop_front()
        {
            staged.bytes -= bytes;
            overdue = Some(end);
        }
        drop(staged);
        overdue.map_or(Ok(()), |end| end.synchronize())
    }

    unsafe fn clear(&self, target: *mut u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { queue!(self, cuMemsetD8Async(address(target), 0, bytes)) }
    }

    unsafe fn copy(&self, target: *mut u8, source: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { queue!(self, cuMemcpyAsync(address(target), address(source), bytes)) }
    }

    unsafe fn fetch(
        &self,
        target: *mut u8,
        source: *const u8,
        bytes: usize,
        peer: DeviceId,
    ) -> Result<()> {
        let (peer, entered) = (Card::get(peer)?, self.card.enter()?);
        self.card.enable_peer_access(peer, &entered);
        let (ours, theirs) = (self.card.context()?, peer.context()?);
        // SAFETY: the caller's promise.
        unsafe {
            queue!(self, cuMemcpyPeerAsync(address(target), ours, address(source), theirs, bytes))
        }
    }

    unsafe fn copy_rows(&self, target: *mut u8, source: *const u8, rows: Rows) -> Result<bool> {
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: ptr::null(),
            srcDevice: address(source),
            srcArray: ptr::null_mut(),
            srcPitch: rows.source_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: ptr::null_mut(),
            dstDevice: address(target),
            dstArray: ptr::null_mut(),
            dstPitch: rows.target_pitch,
            WidthInBytes: rows.width,
            Height: rows.count,
        };
        // SAFETY: the caller's promise.
        match unsafe { queue!(self, cuMemcpy2DAsync_v2(&copy)) } {
            // The driver promises to take only the pitches that it has chosen itself.
            Err(Error::Cuda { code: INVALID_VALUE, .. }) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    unsafe fn write_word(&self, word: *mut u32, value: u32) -> Result<()> {
        let _entered = self.card.enter()?;
        // SAFETY: the caller's promise. With no flags, earlier writes are visible before this one.
        unsafe {
            call!(self.card.driver, cuStreamWriteValue32_v2(self.stream, address(word), value, 0))
        }
    }

    unsafe fn await_word(&self, word: *mut u32, value: u32) -> Result<()> {
        let _entered = self.card.enter()?;
        // SAFETY: the caller's promise. With no flags, the comparison is a cyclic "at least".
        unsafe {
            call!(self.card.driver, cuStreamWaitValue32_v2(self.stream, address(word), value, 0))
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        match (self.card.enter(), self.owner.take()) {
            (Ok(_entered), None) => {
                // SAFETY: our own stream. The driver lets its queued work finish.
                unsafe { (self.card.driver.cuStreamDestroy_v2)(self.stream) };
            }
            (Ok(_entered), Some(owner)) => drop(owner),
            // The owner would call a parent process's driver.
            (Err(_), owner) => std::mem::forget(owner),
        }
    }
}

/// A stream that someone else owns, such as PyTorch's current one. Null is the legacy default
/// stream.
///
/// # Errors
/// Unless it belongs to the primary context of `device`, or if it is the per-thread stream.
///
/// # Safety
/// `stream` is a `CUstream` that lives as long as the result, its clones, and every device, tensor
/// and counter that has used them.
pub unsafe fn stream_from_raw(device: DeviceId, stream: *mut c_void) -> Result<Stream> {
    // SAFETY: the caller's promise.
    unsafe { Handle::adopt(Card::get(device)?, stream.cast(), Some(Box::new(()))) }
        .map(Stream::on_gpu)
}
