//! The crate's error type.

use crate::DType;

/// Why a dtype could not be parsed, or a buffer made or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text is not the name of a dtype.
    #[error("unknown dtype {name:?}; expected one of {}", DType::ALL.map(DType::name).join(", "))]
    UnknownDType {
        /// The text that was given.
        name: String,
    },
    /// The size overflows the address space, or the allocator refused it.
    #[error("cannot allocate {len} elements of {dtype}")]
    OutOfMemory {
        /// The type of the elements.
        dtype: DType,
        /// How many were asked for.
        len: usize,
    },
    /// A buffer was read as a type other than its own.
    #[error("the buffer holds {actual}, not {requested}")]
    WrongDType {
        /// The buffer's type.
        actual: DType,
        /// The type that was asked for.
        requested: DType,
    },
}
