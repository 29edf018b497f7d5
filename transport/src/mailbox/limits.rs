//! How much a mailbox holds.

/// The most sends and receives that a mailbox holds at once.
pub const MAX_PENDING: usize = 16_384;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The longest message that is sent unasked.
    pub(super) eager: usize,
    pub(super) credit: usize,
}

impl Limits {
    pub(super) const PEER: Self = Self { eager: 64 << 10, credit: 2 << 20 };
    /// Larger, because a thread that waits to send to itself can never make the receive.
    pub(super) const SELF: Self = Self { eager: 64 << 20, credit: 128 << 20 };

    pub(super) fn cost(len: usize) -> usize {
        len + 128
    }
}
