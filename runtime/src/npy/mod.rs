//! NumPy's `.npy` files, read and written a few rows at a time.
//!
//! Every header version, both byte orders and Fortran order are read. Files are written as NumPy
//! writes them, in C order and this machine's byte order.
//!
//! ```
//! use std::io::Cursor;
//!
//! use rankwise_devices::{DType, Device, TensorRef};
//! use rankwise_runtime::npy::{Reader, Writer};
//!
//! let mut writer = Writer::new(Vec::new(), DType::I32, &[3, 2])?;
//! writer.write(TensorRef::from_slice(&[1, 2, 3, 4], &[2, 2])?)?;
//! writer.write(TensorRef::from_slice(&[5, 6], &[1, 2])?)?;
//!
//! let mut reader = Reader::new(Cursor::new(writer.finish()?))?;
//! assert_eq!(reader.read_rows(1..3, &Device::cpu())?.to_vec::<i32>()?, [3, 4, 5, 6]);
//! # Ok::<(), rankwise_runtime::npy::Error>(())
//! ```

mod header;
mod literal;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::io;

pub use self::header::Header;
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
