//! NumPy's `.npy` files, read and written a few rows at a time.
//!
//! Files are written as NumPy writes them, in C order and this machine's byte order. The feature
//! `npy-reader` adds `Reader`, which takes every header version, both byte orders and Fortran order.

mod header;
#[cfg(feature = "npy-reader")]
mod parse;
#[cfg(feature = "npy-reader")]
mod reader;
#[cfg(all(test, feature = "npy-reader"))]
mod tests;
mod writer;

use std::io;

pub use self::header::Header;
#[cfg(feature = "npy-reader")]
pub use self::reader::Reader;
pub use self::writer::Writer;

/// Why an array could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes are not a whole `.npy` file.
    #[error("{0}")]
    Malformed(String),
    /// NumPy has such arrays and we don't, or the other way round.
    #[error("{0}")]
    Unsupported(String),
    /// The call doesn't fit the array.
    #[error("{0}")]
    Argument(String),
    /// Reading or writing failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The tensor could not be made or viewed.
    #[error(transparent)]
    Device(#[from] rankwise_devices::Error),
}
