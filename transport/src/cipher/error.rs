//! Why a handshake or a session ends.

use std::io::{self, ErrorKind};

/// Why a handshake or a session ends. Inside an [`io::Error`], [`Error::of`] finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The other end has another key or context, or the handshake was altered. Its kind is
    /// `PermissionDenied`.
    #[error("the other end has another token")]
    OtherKey,
    /// A record is not the next one that the other end sealed. Its kind is `InvalidData`.
    #[error("bytes were altered, dropped or replayed on the way")]
    Tampered,
    /// There is nothing to make a key from.
    #[error("the system gives no random bytes")]
    NoRandomness,
}

impl Error {
    /// The cipher's error, if `error` is one.
    pub fn of(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::OtherKey => ErrorKind::PermissionDenied,
            Error::Tampered => ErrorKind::InvalidData,
            Error::NoRandomness => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
