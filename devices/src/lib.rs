#![doc = include_str!("../README.md")]

mod allocator;
mod buffer;
mod complex;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
pub mod cuda;
mod device;
mod device_id;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod driver;
mod dtype;
mod element_type;
mod error;
mod float8;
pub mod float_mode;
#[allow(unsafe_code)]
mod host;
mod layout;
mod number;
#[allow(unsafe_code)]
mod raw;
pub mod simd;
mod stream;
mod stream_view;
#[allow(unsafe_code)]
mod sys;
mod tensor;
#[allow(unsafe_code)]
mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use allocator::{
    AllocationStats, Allocator, Block, CachingAllocator, Leak, SystemAllocator, TrackingAllocator,
};
pub use buffer::{Buffer, BufferMut, Dynamic};
pub use complex::{complex32, complex64, complex128};
pub use device::Device;
pub use device_id::DeviceId;
pub use dtype::{DType, DTypeClass, Element, ElementVisitor};
pub use element_type::{ElementType, Quantization, QuantizedKind};
pub use error::{Error, Result};
pub use float8::{f8e4m3, f8e5m2};
pub use half::{bf16, f16};
pub use host::HostBuffer;
pub use layout::{Layout, MAX_RANK, broadcast_shapes};
pub use number::Number;
pub use raw::RawBuffer;
pub use stream::{Counter, Event, Pending, Stream};
pub use stream_view::StreamView;
pub use tensor::{Tensor, TensorMut, TensorRef};
pub use view::{View, ViewMut};

/// No caller's code runs under this crate's locks, so a poisoned one still guards sound data.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
