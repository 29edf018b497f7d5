//! Why a store refused or failed a call.

use std::path::PathBuf;

use crate::net::{HostPort, NetError};

/// Why a store refused or failed a call.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The server could not be started or reached.
    #[error(transparent)]
    Net(#[from] NetError),
    /// Some other program is on the port.
    #[error("the program on {address} is not a store: {reason}. Choose another port")]
    NotAStore {
        /// Where the store was expected.
        address: HostPort,
        /// What that program did.
        reason: String,
    },
    /// The store is not for this process, which has no token.
    #[error(
        "the store at {address} belongs to user {user}. Choose another port, or give the ranks of \
         both users one token"
    )]
    OtherUser {
        /// The server's address.
        address: HostPort,
        /// The id of the user who serves it.
        user: u32,
    },
    /// The connection broke. A server also closes it to refuse a request, since the protocol has
    /// no error reply.
    #[error("lost the store at {address}: {reason}")]
    Disconnected {
        /// The server's address.
        address: HostPort,
        /// How it broke.
        reason: String,
    },
    /// The store's file cannot be used.
    #[error("cannot use the store file {}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        reason: String,
    },
    /// A key, a value or the whole store would pass its limit.
    #[error("{what} would be {size}, but the limit is {limit}")]
    TooLarge {
        /// What was measured, and in which unit.
        what: &'static str,
        /// The refused size.
        size: usize,
        /// The largest size allowed.
        limit: usize,
    },
    /// `add` met a value that is not a decimal number, or the total does not fit 64 bits.
    #[error("cannot add {delta} to the key {key:?}: the result is not a 64-bit number")]
    NotACounter {
        /// The key.
        key: String,
        /// What was to be added.
        delta: i64,
    },
    /// Any other failure, such as that of a store implemented outside this crate.
    #[error("the store failed: {0}")]
    Other(String),
}

pub(super) fn check_size(what: &'static str, size: usize, limit: usize) -> Result<(), StoreError> {
    if size > limit { Err(StoreError::TooLarge { what, size, limit }) } else { Ok(()) }
}

/// Checks the sizes of one call's key and value.
pub(super) fn check_entry(key: &[u8], value: &[u8]) -> Result<(), StoreError> {
    check_size("the key's length in bytes", key.len(), super::MAX_KEY_BYTES)?;
    check_size("the value's length in bytes", value.len(), super::MAX_VALUE_BYTES)
}
