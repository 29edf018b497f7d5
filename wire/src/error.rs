//! The crate's one error type.

use std::io;

/// Why something could not be sent, received or parsed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The stream ended before the first byte of an item.
    #[error("the stream ended")]
    Closed,
    /// The stream ended inside an item.
    #[error("the stream ended inside a value, after {received} of {expected} bytes")]
    Truncated {
        /// The bytes that were needed.
        expected: usize,
        /// The bytes that arrived.
        received: usize,
    },
    /// A received length is over the receiver's limit.
    #[error("received the length {length}, but the limit is {limit}")]
    TooLong {
        /// The length that the peer announced.
        length: u64,
        /// The most that the receiver accepts.
        limit: usize,
    },
    /// A received string is not UTF-8.
    #[error("received a string that is not UTF-8: {0}")]
    NotUtf8(#[from] std::str::Utf8Error),
    /// A rank is not below the size of its group.
    #[error("rank {rank} is out of range for a group of {size}")]
    RankOutOfRange {
        /// The refused rank.
        rank: u64,
        /// The size of the group.
        size: usize,
    },
    /// A port is not a number from 0 to 65535.
    #[error("{0:?} is not a port (0 to 65535)")]
    BadPort(String),
    /// The stream itself failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Io(error) => return error,
            Error::Closed | Error::Truncated { .. } => io::ErrorKind::UnexpectedEof,
            _ => io::ErrorKind::InvalidData,
        };
        io::Error::new(kind, error)
    }
}

/// Checks a received count against the caller's limit and against what a slice of `T` can hold.
pub(crate) fn checked_count<T>(length: u64, limit: usize) -> Result<usize, Error> {
    const { assert!(size_of::<T>() > 0, "elements must have a size") };
    let limit = limit.min((isize::MAX as usize - size_of::<u64>()) / size_of::<T>());
    usize::try_from(length).ok().filter(|&n| n <= limit).ok_or(Error::TooLong { length, limit })
}
