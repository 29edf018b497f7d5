//! What the service thread's poller knows its sources by.

use mio::Token;

pub(super) const WAKER: Token = Token(0);
pub(super) const LISTENERS: Token = Token(1);

/// Hands out tokens that are never used twice, so that a stale event finds nothing.
#[derive(Debug)]
pub(super) struct Tokens(usize);

impl Tokens {
    pub(super) fn new() -> Self {
        Self(LISTENERS.0)
    }

    pub(super) fn next(&mut self) -> Token {
        self.0 += 1;
        Token(self.0)
    }
}
