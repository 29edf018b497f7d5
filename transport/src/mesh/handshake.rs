//! The four frames that open a connection, by which each end proves that it belongs to the job.
//!
//! ```text
//! dialler   Hello      job, both ranks, purpose, a fresh nonce
//! acceptor  Challenge  a fresh nonce, and a MAC of both frames
//! dialler   Proof      a MAC of both frames; for a local link, the ring's memory
//! acceptor  Verdict    whether the connection is taken; for a segment, its memory
//! ```

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use hmac_sha256::HMAC;
use rankwise_wire::{Encoder, WireRead};

use super::socket::Socket;

/// The last byte is the version of the handshake, the control frames and the link layouts.
const MAGIC: [u8; 8] = *b"rankwis\x02";
const FRAME: usize = 80;

pub(super) type Frame = [u8; FRAME];

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Purpose {
    Control,
    Link(u64),
    Segment { channel: u64, serial: u64, len: u64 },
    Tripwire,
}

impl Purpose {
    pub(super) fn channel(self) -> Option<u64> {
        match self {
            Self::Control | Self::Tripwire => None,
            Self::Link(channel) | Self::Segment { channel, .. } => Some(channel),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub(super) job: [u8; 16],
    pub(super) from: u32,
    pub(super) to: u32,
    pub(super) purpose: Purpose,
    pub(super) nonce: [u8; 16],
}

impl Hello {
    pub(super) fn encode(&self) -> Frame {
        let purpose: [u64; 4] = match self.purpose {
            Purpose::Control => [0; 4],
            Purpose::Link(channel) => [1, channel, 0, 0],
            Purpose::Segment { channel, serial, len } => [2, channel, serial, len],
            Purpose::Tripwire => [3, 0, 0, 0],
        };
        let mut encoder = Encoder::new();
        encoder.bytes(&MAGIC).bytes(&self.job).value(self.from).value(self.to);
        encoder.value(purpose).bytes(&self.nonce);
        frame(&[&encoder.into_bytes()])
    }

    pub(super) fn decode(frame: &Frame) -> Option<Self> {
        let mut rest = frame.strip_prefix(&MAGIC)?;
        let (job, from, to) =
            (rest.recv_value().ok()?, rest.recv_value().ok()?, rest.recv_value().ok()?);
        let purpose = match rest.recv_value::<[u64; 4]>().ok()? {
            [0, 0, 0, 0] => Purpose::Control,
            [1, channel, 0, 0] => Purpose::Link(channel),
            [2, channel, serial, len] => Purpose::Segment { channel, serial, len },
            [3, 0, 0, 0] => Purpose::Tripwire,
            _ => return None,
        };
        Some(Self { job, from, to, purpose, nonce: rest.recv_value().ok()? })
    }
}

/// The acceptor's last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Taken,
    /// The channel is not open or the segment not offered yet, or the acceptor's own dial wins.
    NotNow,
    /// Memory cannot be shared.
    NoMemory,
}

impl Verdict {
    pub(super) fn encode(self) -> Frame {
        frame(&[&[self as u8]])
    }

    pub(super) fn decode(frame: &Frame) -> Option<Self> {
        [Self::Taken, Self::NotNow, Self::NoMemory].get(usize::from(frame[0])).copied()
    }
}

/// What both MACs cover, so that neither can be replayed on another connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transcript {
    pub(super) hello: Hello,
    pub(super) nonce: [u8; 16],
}

impl Transcript {
    pub(super) fn from_challenge(hello: Hello, challenge: &Frame) -> Self {
        Self { hello, nonce: std::array::from_fn(|index| challenge[index]) }
    }

    pub(super) fn challenge(&self, key: &[u8; 32]) -> Frame {
        frame(&[&self.nonce, &self.mac(key, b"challenge")])
    }

    pub(super) fn proof(&self, key: &[u8; 32]) -> Frame {
        frame(&[&self.mac(key, b"proof")])
    }

    fn mac(&self, key: &[u8; 32], role: &[u8]) -> [u8; 32] {
        HMAC::mac([&self.hello.encode(), &self.nonce[..], role].concat(), key)
    }
}

/// Compares in constant time.
pub(super) fn same(a: &Frame, b: &Frame) -> bool {
    std::hint::black_box(a.iter().zip(b).fold(0, |difference, (a, b)| difference | (a ^ b))) == 0
}

fn frame(parts: &[&[u8]]) -> Frame {
    let (bytes, mut frame) = (parts.concat(), [0; FRAME]);
    frame[..bytes.len()].copy_from_slice(&bytes);
    frame
}

/// A connection that is exchanging frames. It never reads past one, as what follows is not its own.
#[derive(Debug)]
pub(super) struct Exchange {
    pub(super) socket: Socket,
    pub(super) is_local: bool,
    /// The file that came with a frame.
    pub(super) file: Option<OwnedFd>,
    partial: Frame,
    filled: usize,
}

impl Exchange {
    pub(super) fn new(socket: Socket, is_local: bool) -> Self {
        Self { socket, is_local, file: None, partial: [0; FRAME], filled: 0 }
    }

    /// Returns false if the socket is still connecting.
    pub(super) fn send(&self, frame: &Frame, file: Option<BorrowedFd<'_>>) -> io::Result<bool> {
        match self.socket.write_with_file(frame, file)? {
            0 => Ok(false),
            FRAME => Ok(true),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    /// Answers on a socket that is connected and has an empty buffer.
    pub(super) fn reply(&self, frame: &Frame, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        if self.send(frame, file)? { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    pub(super) fn receive(&mut self) -> io::Result<Option<Frame>> {
        while self.filled < FRAME {
            match self.socket.read_with_file(&mut self.partial[self.filled..], &mut self.file)? {
                0 => return Ok(None),
                count => self.filled += count,
            }
        }
        self.filled = 0;
        Ok(Some(self.partial))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello() -> Hello {
        let purpose = Purpose::Segment { channel: 7, serial: 8, len: 9 };
        Hello { job: [1; 16], from: 2, to: 3, purpose, nonce: [4; 16] }
    }

    #[test]
    fn a_damaged_hello_is_refused_or_encodes_back_to_itself() {
        let mut random = fastrand::Rng::with_seed(2);
        assert_eq!(Hello::decode(&hello().encode()), Some(hello()));
        for _ in 0..20_000 {
            let mut frame = hello().encode();
            (0..random.usize(1..4)).for_each(|_| frame[random.usize(..FRAME)] = random.u8(..));
            assert!(Hello::decode(&frame).is_none_or(|decoded| decoded.encode() == frame));
        }
    }

    #[test]
    fn a_proof_fits_only_its_key_role_and_connection() {
        let transcript = Transcript { hello: hello(), nonce: [5; 16] };
        let proof = transcript.proof(&[6; 32]);
        assert!(same(&proof, &transcript.proof(&[6; 32])));
        assert!(!same(&proof, &transcript.proof(&[7; 32])));
        assert!(!same(&proof, &Transcript { nonce: [0; 16], ..transcript }.proof(&[6; 32])));
        let other = Transcript { hello: Hello { from: 1, ..hello() }, ..transcript };
        assert!(!same(&proof, &other.proof(&[6; 32])));
        assert_ne!(proof[..32], transcript.challenge(&[6; 32])[16..48]);
    }
}
