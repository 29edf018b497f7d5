//! Tensors: owned, borrowed, and borrowed for writing.

mod buffer;
mod copy;
#[allow(unsafe_code)]
mod exclusive;
#[allow(unsafe_code)]
mod owned;
mod quantize;
#[allow(unsafe_code)]
mod queued;
#[allow(unsafe_code)]
mod region;
#[allow(unsafe_code)]
mod rows;
#[allow(unsafe_code)]
mod shared;
#[allow(unsafe_code)]
mod staging;
#[allow(unsafe_code)]
mod transfer;

pub use exclusive::TensorMut;
pub use owned::Tensor;
#[cfg(feature = "cuda")]
pub(crate) use region::layout_of_slice;
pub use shared::TensorRef;
