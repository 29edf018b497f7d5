//! The frames of the control channel.

use super::departure::Departure;

/// The longest control message. Longer ones are dropped.
pub const MAX_CONTROL_BYTES: usize = 1 << 20;
pub(super) const HEADER: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The dialler's first frame: from now on it will say goodbye before it closes.
    Ready,
    Direct,
    Broadcast,
    Goodbye,
    Died,
    /// `rank` is a host's number, and `serial` its [incarnation](super::presence).
    Presence,
    /// A message that is passed on until it reaches the rank `serial`.
    Relayed,
    /// A broadcast that `rank` has got altered bytes from the rank in the payload.
    Tampered,
    /// The last frame of a connection that its sender can no longer read.
    Retire,
}

/// `rank` is the origin, except that for `Died` it is the rank that died.
#[derive(Debug, PartialEq)]
pub(super) struct Frame<'a> {
    pub(super) kind: Kind,
    pub(super) rank: usize,
    pub(super) serial: u64,
    pub(super) payload: &'a [u8],
}

impl<'a> Frame<'a> {
    pub(super) fn bare(kind: Kind, rank: usize, serial: u64) -> Self {
        Self { kind, rank, serial, payload: &[] }
    }

    /// `None` for a guess, which is not passed on.
    pub(super) fn of_departure(rank: usize, how: &Departure) -> Option<Self> {
        let kind = match how {
            Departure::Goodbye => Kind::Goodbye,
            Departure::Died => Kind::Died,
            Departure::Refused | Departure::Silent => return None,
        };
        Some(Self::bare(kind, rank, 0))
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let (len, rank) = (self.payload.len() as u32, self.rank as u32);
        let parts: [&[u8]; 5] = [
            &len.to_le_bytes(),
            &rank.to_le_bytes(),
            &self.serial.to_le_bytes(),
            &[self.kind as u8],
            self.payload,
        ];
        parts.concat()
    }

    /// The first frame of `bytes` if all of it has come, or `Err` if it is malformed.
    pub(super) fn decode(mut bytes: &'a [u8], ranks: usize) -> Result<Option<Self>, ()> {
        use rankwise_wire::WireRead;
        let (Ok([len, rank]), Ok(serial), Ok(kind)) =
            (bytes.recv_value::<[u32; 2]>(), bytes.recv_value(), bytes.recv_value::<u8>())
        else {
            return Ok(None);
        };
        let kinds = [
            Kind::Ready,
            Kind::Direct,
            Kind::Broadcast,
            Kind::Goodbye,
            Kind::Died,
            Kind::Presence,
            Kind::Relayed,
            Kind::Tampered,
            Kind::Retire,
        ];
        let kind = *kinds.get(usize::from(kind)).ok_or(())?;
        if len as usize > MAX_CONTROL_BYTES || rank as usize >= ranks {
            return Err(());
        }
        Ok(bytes.get(..len as usize).map(|payload| Self {
            kind,
            rank: rank as usize,
            serial,
            payload,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_frame_is_refused_incomplete_or_itself() {
        let frame = Frame { kind: Kind::Broadcast, rank: 3, serial: 9, payload: b"hello" };
        assert_eq!(Frame::decode(&frame.encode(), 4), Ok(Some(Frame { ..frame })));
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let mut bytes = frame.encode();
            let index = random.usize(..bytes.len());
            bytes[index] = random.u8(..);
            bytes.truncate(random.usize(..2 * bytes.len()));
            if let Ok(Some(decoded)) = Frame::decode(&bytes, 4) {
                assert!(decoded.rank < 4 && bytes.starts_with(&decoded.encode()));
            }
        }
    }
}
