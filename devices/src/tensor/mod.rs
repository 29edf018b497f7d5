//! Tensors: owned, borrowed, and borrowed for writing.

mod copy;
#[allow(unsafe_code)]
mod exclusive;
#[allow(unsafe_code)]
mod owned;
mod quantize;
#[allow(unsafe_code)]
mod region;
#[allow(unsafe_code)]
mod shared;

pub use exclusive::TensorMut;
pub use owned::Tensor;
pub use shared::TensorRef;
