//! NVIDIA GPUs: their properties, their libraries, and the way in for other CUDA code.
//!
//! Tensors, streams and copies need nothing from here: [`Device::open`](crate::Device::open) a
//! [`DeviceId::Cuda`]. Everything runs in the cards' primary contexts, as in PyTorch and cudarc, and
//! leaves the calling thread's current context as it was.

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
