//! The header of everything that a mailbox sends.

pub(super) const HEADER: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A message with its payload, paid for with credit.
    Eager,
    /// A message that waits at the sender, as number `id`.
    Offer,
    /// A receive has matched offer `id`.
    Accept,
    /// The payload of offer `id`.
    Payload,
    /// `len` bytes of credit, returned.
    Credit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub(super) kind: Kind,
    pub(super) label: u8,
    pub(super) tag: u64,
    pub(super) len: u64,
    pub(super) id: u64,
}

impl Frame {
    pub(super) fn of(kind: Kind) -> Self {
        Self { kind, label: 0, tag: 0, len: 0, id: 0 }
    }

    #[inline]
    pub(super) fn encode(&self) -> [u8; HEADER] {
        let words = [self.kind as u64 | u64::from(self.label) << 8, self.tag, self.len, self.id];
        let mut bytes = [0; HEADER];
        for (chunk, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *chunk = word.to_le_bytes();
        }
        bytes
    }

    #[inline]
    pub(super) fn decode(bytes: &[u8; HEADER]) -> Option<Self> {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let kinds = [Kind::Eager, Kind::Offer, Kind::Accept, Kind::Payload, Kind::Credit];
        let kind = *kinds.get(usize::from(bytes[0]))?;
        Some(Self { kind, label: bytes[1], tag: word(1), len: word(2), id: word(3) })
    }
}
