//! What every kind of link does.

use std::fmt::Debug;
use std::io;
use std::ops::Range;

use mio::{Registry, Token};

/// Memory that transfers will use, for [`Channel::register`](crate::mesh::Channel::register).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Where it lies.
    pub addresses: Range<usize>,
    /// Whether bytes may be received into it.
    pub is_writable: bool,
}

impl Region {
    /// Memory that is only sent from.
    #[inline]
    pub fn readable(bytes: &[u8]) -> Self {
        let start = bytes.as_ptr().expose_provenance();
        Self { addresses: start..start + bytes.len(), is_writable: false }
    }

    /// Memory that is sent from and received into.
    #[inline]
    pub fn writable(bytes: &mut [u8]) -> Self {
        let start = bytes.as_mut_ptr().expose_provenance();
        Self { addresses: start..start + bytes.len(), is_writable: true }
    }
}

/// An ordered byte stream to one peer, whose calls never block.
///
/// With `sleepy`, a call that leaves its caller waiting arranges for an event in the registry.
///
/// # Borrowed buffers
///
/// A slice is lent for one call. A link that completes later copies it, as a cipher does into its
/// records and a fabric into bounce buffers of its own. That is all that safe code can ask for.
///
/// The one exception is a `body` in [registered](Self::register) memory, which a fabric may hand to
/// its card. Registering is `unsafe` for the channel's user, who must deregister before the borrow
/// ends, be that by success, failure, timeout or panic. [`deregister`](Self::deregister) cannot fail
/// and needs nothing of the peer: a fabric that still has work posted closes its endpoint, which
/// stops the card, and only then frees the keys. Dropping a link does the same. A registration is
/// never kept for next time, since the addresses may by then belong to something else.
pub(crate) trait Link: Debug + Send + Sync {
    /// Has the link's events end a sleep on `registry`.
    fn attach(&self, registry: &Registry, token: Token) -> io::Result<()>;

    /// Posts a prefix of `head` followed by `body`, and returns its length, which is 0 if the link
    /// is full. It also advances what was posted before.
    fn send(&mut self, head: &[u8], body: &[u8], sleepy: bool) -> io::Result<usize>;

    /// Returns how many of the next bytes now lie in `head` followed by `body`. The end of the
    /// stream is an error. A registered `body` may stay posted after 0, until it is offered again.
    fn receive(&mut self, head: &mut [u8], body: &mut [u8], sleepy: bool) -> io::Result<usize>;

    /// Advances what was sent, and returns how many of its last bytes are not complete. Complete
    /// bytes go on with no further call, and their memory is free.
    fn poll(&mut self, _sleepy: bool) -> io::Result<usize> {
        Ok(0)
    }

    /// Lets the link use `memory` between calls. It comes before the first transfer that does.
    fn register(&mut self, _memory: &[Region]) -> io::Result<()> {
        Ok(())
    }

    /// Ends all use of registered memory, even if that breaks the link.
    fn deregister(&mut self) {}

    /// A hint that fewer than `bytes` need not end a sleep.
    fn wake_only_for(&self, _bytes: usize) {}

    /// Takes in an event that the registry reported.
    fn woken(&mut self) {}

    /// Whether it has finished connecting. Until then it is full.
    fn is_open(&self) -> bool {
        true
    }

    /// Whether closing now could lose bytes that were sent.
    fn is_in_flight(&self) -> bool {
        false
    }
}
