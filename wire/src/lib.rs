#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

// A `Pod` type has no known fields, so its bytes could not be swapped.
#[cfg(target_endian = "big")]
compile_error!("rankwise-wire needs a little-endian target");

mod decoder;
mod encoder;
mod error;
mod numbers;
mod read;
mod write;

pub use bytemuck::Pod;
pub use decoder::{Decoder, Fields, Fill};
pub use encoder::Encoder;
pub use error::Error;
pub use numbers::{Port, Rank};
pub use read::WireRead;
pub use write::WireWrite;
