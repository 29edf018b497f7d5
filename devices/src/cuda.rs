//! NVIDIA GPUs: their properties, their libraries, and the way in for other CUDA code.
//!
//! Tensors, streams and copies need nothing from here: [`Device::open`](crate::Device::open) a
//! [`DeviceId::Cuda`]. Everything runs in the cards' primary contexts, as in PyTorch and cudarc, and
//! leaves the calling thread's current context as it was. A card gets a context only when the
//! program opens it or passes in one of its streams.
//!
//! # Libraries
//!
//! Building needs no toolkit. The driver, which must be for CUDA 12.0 or later, and the libraries
//! beside it are loaded at their first use; [`Library`] says where they are looked for.
//!
//! CUDA does not survive `fork`. Once the driver has started, a forked child gets
//! [`Error::DeviceUnavailable`](crate::Error::DeviceUnavailable) from every GPU call, and must not
//! touch pinned memory.
//!
//! # Streams and copies
//!
//! Each opened device has a new stream, which does not wait for the legacy default stream. Every
//! tensor has a [home stream](TensorRef::stream), and may be dropped while work on it is queued.
//! Work on tensors with different homes runs on one of those streams, and the others wait for it.
//!
//! The host does not wait for a fill, or for a copy within a GPU or between two. A copy from the
//! host goes through pinned memory, and waits only while 64 MiB or 1,024 such copies are queued on
//! its stream. A copy to the host waits, unless [`Stream::start_copy`] makes it. So does a copy of
//! 4-bit elements that are strided or share a byte with others, because it goes through the host.
//!
//! Strided copies are made of the driver's 2D copies, which are slow when rows are short, as in a
//! transposition. A kernel of `rankwise-jit` moves such elements faster.
//!
//! Calls that lend or compute on elements on the host, such as [`TensorRef::as_slice`] and
//! [`Tensor::quantize`], refuse a GPU's memory. A `bool` on a GPU is true unless its byte is 0, and
//! arrives on the host as 0 or 1.
//!
//! # Memory
//!
//! Each card has one [`CachingAllocator`](crate::CachingAllocator), which keeps all freed memory
//! and neither splits nor merges blocks. A freed block can be reused at once on its own stream, and
//! on another after its last use has ended. The block carries that event itself, so an allocator of
//! your own is safe too. When memory runs out, the cache is emptied and the request is tried again.
//! [`Card::empty_cache`] does the same for the sake of other libraries. Both wait for the whole GPU.
//!
//! [`Device::host`] gives pinned memory, which every GPU can use.
//!
//! # Other CUDA code
//!
//! | To | Call |
//! |---|---|
//! | Use cudarc's stream | [`stream_from_cudarc`], then [`Device::of`] |
//! | Use any other `CUstream`, such as PyTorch's | [`stream_from_raw`] |
//! | Take over a `CudaSlice` | [`tensor_from_cudarc`] |
//! | Borrow a `CudaView` or `CudaViewMut` | [`with_view`], [`with_view_mut`] |
//! | Wrap other memory | [`Tensor::from_foreign`], [`TensorRef::from_raw_parts_on`] |
//! | Launch your own work on a stream | [`Current::of`], inside [`Stream::borrowing`] |
//! | Time that work | [`Timer`] |
//!
//! Your program's features decide which CUDA version [`cudarc`] is built for and how it links.
//! Without them it asks `nvcc`, or takes the latest version that it knows. If it refuses your
//! toolkit's version, set `CUDARC_CUDA_VERSION=13000`. This crate's own calls work with any choice.

use std::ptr;
use std::sync::Arc;

pub use cudarc;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};

use crate::driver::Handle;
pub use crate::driver::{Card, Current, Library, Timer, VARIABLES};
pub use crate::driver::{check, driver_version, stream_from_raw};
use crate::tensor::layout_of_slice;
use crate::{Device, DeviceId, Element, Result, Stream, Tensor, TensorMut, TensorRef};

/// The same stream as cudarc's. [`Device::of`] makes a device that uses it.
///
/// # Errors
/// Unless it belongs to a primary context, or if it is the per-thread stream.
pub fn stream_from_cudarc(stream: Arc<CudaStream>) -> Result<Stream> {
    let card = Card::get(DeviceId::Cuda(stream.context().ordinal() as u32))?;
    // SAFETY: the owner keeps the stream alive.
    unsafe { Handle::adopt(card, stream.cu_stream(), Some(Box::new(stream))) }.map(Stream::on_gpu)
}

/// A contiguous tensor that owns cudarc's buffer, without a copy. The buffer's stream is its home.
///
/// # Errors
/// As [`stream_from_cudarc`], or unless it has exactly the elements of `shape`.
pub fn tensor_from_cudarc<T: Element>(mut buffer: CudaSlice<T>, shape: &[usize]) -> Result<Tensor> {
    let (layout, theirs) = (layout_of_slice(buffer.len(), shape)?, buffer.stream().clone());
    let (device, bytes) = (Device::of(&stream_from_cudarc(theirs.clone())?), buffer.num_bytes());
    let start = pointer(buffer.device_ptr_mut(&theirs).0);
    // SAFETY: `device_ptr_mut` has put the stream after cudarc's other uses of the buffer, which
    // frees its memory in that stream's order.
    unsafe { Tensor::from_foreign(&device, start, bytes, T::DTYPE, layout, buffer) }
}

/// Lends a view of cudarc's to `borrower` as a contiguous tensor, whose home is the view's stream.
/// cudarc orders the work that is queued meanwhile as it does its own.
///
/// # Errors
/// As [`tensor_from_cudarc`].
pub fn with_view<T: Element, R>(
    view: CudaView<'_, T>,
    shape: &[usize],
    borrower: impl FnOnce(TensorRef<'_>) -> R,
) -> Result<R> {
    let (layout, theirs) = (layout_of_slice(view.len(), shape)?, view.stream().clone());
    let (stream, bytes) = (stream_from_cudarc(theirs.clone())?, view.num_bytes());
    let (start, _records_the_use) = view.device_ptr(&theirs);
    // SAFETY: cudarc puts earlier writes before, and later ones after, what is queued here.
    unsafe { TensorRef::from_raw_parts_on(&stream, pointer(start), bytes, T::DTYPE, layout) }
        .map(borrower)
}

/// As [`with_view`], for writing.
///
/// # Errors
/// As [`tensor_from_cudarc`].
pub fn with_view_mut<T: Element, R>(
    mut view: CudaViewMut<'_, T>,
    shape: &[usize],
    borrower: impl FnOnce(TensorMut<'_>) -> R,
) -> Result<R> {
    let (layout, theirs) = (layout_of_slice(view.len(), shape)?, view.stream().clone());
    let (stream, bytes) = (stream_from_cudarc(theirs.clone())?, view.num_bytes());
    let (start, _records_the_use) = view.device_ptr_mut(&theirs);
    // SAFETY: cudarc puts earlier uses before, and later ones after, what is queued here.
    unsafe { TensorMut::from_raw_parts_on(&stream, pointer(start), bytes, T::DTYPE, layout) }
        .map(borrower)
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}
