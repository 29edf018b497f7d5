#![doc = include_str!("../README.md")]

mod buffer;
mod dtype;
mod error;
#[allow(unsafe_code)]
mod host;
#[allow(unsafe_code)]
mod raw;
#[allow(unsafe_code)]
mod view;

pub use buffer::{Buffer, BufferMut, Dynamic};
pub use dtype::{DType, Element};
pub use error::Error;
pub use half::{bf16, f16};
pub use host::HostBuffer;
pub use raw::RawBuffer;
pub use view::{View, ViewMut};
