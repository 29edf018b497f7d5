//! The error of an asynchronous operation.

use std::fmt;

use crate::Error;

/// An operation's error, with the buffers that it was given.
///
/// `?` turns it into the plain [`Error`].
pub struct Failed<B> {
    pub(super) error: Error,
    pub(super) buffer: Option<B>,
}

impl<B> Failed<B> {
    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffers, whose outputs hold unspecified values. A forked child does not get them back.
    pub fn into_buffer(self) -> Option<B> {
        self.buffer
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}
