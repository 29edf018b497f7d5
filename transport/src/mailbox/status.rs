//! What a mailbox tells its owner.

use std::io;

/// Names a send or a receive until it completes. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) u64);

/// What is known of a message without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The peer that sent it.
    pub source: usize,
    /// What receives are matched by.
    pub tag: u64,
    /// The kind of content, on which sender and receiver must agree.
    pub label: u8,
    /// The payload's length in bytes.
    pub len: usize,
}

/// How a send or a receive ended, with its buffer.
#[derive(Debug)]
pub enum Completion<S, R> {
    /// The message is on its way, as long as the mailbox is kept advancing.
    Sent(S),
    /// The message is at the start of the buffer.
    Received(R, Envelope),
    /// The matching message is too long or has another label. It stays for another receive.
    Unfit(R, Envelope),
    /// The send was given up.
    SendCancelled(S),
    /// The receive was given up.
    ReceiveCancelled(R),
}

/// What [`try_receive`](super::Mailbox::try_receive) found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    /// A message of this many bytes is at the start of the buffer.
    Received(usize),
    /// Nothing has come yet.
    Nothing,
    /// It takes a posted [`receive`](super::Mailbox::receive) to go on.
    Post,
}

/// Something that a mailbox needs from a peer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Need<'a> {
    /// The peer, or `None` if any will do.
    pub peer: Option<usize>,
    /// Whether the peer must take a message, as opposed to sending one.
    pub sending: bool,
    /// Why the need can no longer be met, if so.
    pub broken: Option<&'a io::Error>,
}
