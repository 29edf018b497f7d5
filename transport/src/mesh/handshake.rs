//! The four frames that open a connection, by which each end proves that it belongs to the job.
//!
//! ```text
//! dialler   Hello      job, both ranks, purpose, and the cipher's greeting, which covers them
//! acceptor  Reply      the cipher's reply
//! dialler   Proof      the cipher's proof; for a local link, the ring's memory
//! acceptor  Verdict    a record: whether the connection is taken, and how many its link has; for a segment, its memory
//! ```
//!
//! The session that this gives goes on only over TCP, in a job that is encrypted.

use std::io::{self, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};

use rankwise_wire::{Encoder, WireRead};

use super::socket::Socket;
use crate::cipher::{self, Greeting, RECORD_OVERHEAD, Session};

/// The last byte is the version of the handshake, the control frames and the link layouts.
const MAGIC: [u8; 8] = *b"rankwis\x03";
const HELLO: usize = 64;
const FRAME: usize = HELLO + size_of::<Greeting>();

pub(super) type Frame = [u8; FRAME];

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Purpose {
    Control,
    Link(u64),
    /// A further connection of a link, whose first has the index 0.
    Stripe {
        channel: u64,
        index: u64,
    },
    Segment {
        channel: u64,
        serial: u64,
        len: u64,
    },
    Tripwire,
}

impl Purpose {
    pub(super) fn channel(self) -> Option<u64> {
        match self {
            Self::Control | Self::Tripwire => None,
            Self::Link(channel) | Self::Stripe { channel, .. } | Self::Segment { channel, .. } => {
                Some(channel)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub(super) job: [u8; 16],
    pub(super) from: u32,
    pub(super) to: u32,
    pub(super) purpose: Purpose,
}

impl Hello {
    /// The start of the first frame, and the context of the cipher's handshake.
    pub(super) fn encode(&self) -> Vec<u8> {
        let purpose: [u64; 4] = match self.purpose {
            Purpose::Control => [0; 4],
            Purpose::Link(channel) => [1, channel, 0, 0],
            Purpose::Segment { channel, serial, len } => [2, channel, serial, len],
            Purpose::Tripwire => [3, 0, 0, 0],
            Purpose::Stripe { channel, index } => [4, channel, index, 0],
        };
        let mut encoder = Encoder::new();
        encoder.bytes(&MAGIC).bytes(&self.job).value(self.from).value(self.to);
        encoder.value(purpose).into_bytes()
    }

    pub(super) fn decode(frame: &Frame) -> Option<(Self, Greeting)> {
        let mut rest = frame.strip_prefix(&MAGIC)?;
        let (job, from, to) =
            (rest.recv_value().ok()?, rest.recv_value().ok()?, rest.recv_value().ok()?);
        let purpose = match rest.recv_value::<[u64; 4]>().ok()? {
            [0, 0, 0, 0] => Purpose::Control,
            [1, channel, 0, 0] => Purpose::Link(channel),
            [2, channel, serial, len] => Purpose::Segment { channel, serial, len },
            [3, 0, 0, 0] => Purpose::Tripwire,
            [4, channel, index, 0] => Purpose::Stripe { channel, index },
            _ => return None,
        };
        Some((Self { job, from, to, purpose }, rest.try_into().ok()?))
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

/// The message that a frame is, with the rest of it empty.
pub(super) fn message<const LEN: usize>(frame: &Frame) -> Result<&[u8; LEN], cipher::Error> {
    let parts = frame.split_first_chunk().filter(|(_, rest)| rest.iter().all(|&byte| byte == 0));
    parts.map(|(message, _)| message).ok_or(cipher::Error::OtherKey)
}

pub(super) fn frame(parts: &[&[u8]]) -> Frame {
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
    /// Once the other end has proved the key.
    pub(super) session: Option<Session>,
    /// How many connections the link has. The acceptor decides, and tells in its verdict.
    pub(super) connections: u8,
    partial: Frame,
    filled: usize,
}

impl Exchange {
    pub(super) fn new(socket: Socket, is_local: bool) -> Self {
        Self {
            socket,
            is_local,
            file: None,
            session: None,
            connections: 1,
            partial: [0; FRAME],
            filled: 0,
        }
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

    /// Sends the verdict, as a record that fills its frame.
    pub(super) fn pronounce(
        &mut self,
        verdict: Verdict,
        file: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let mut contents = [0; FRAME - RECORD_OVERHEAD];
        (contents[0], contents[1]) = (verdict as u8, self.connections);
        let (session, mut frame) = (self.session()?, [0; FRAME]);
        session.seal(&contents);
        session.flush(|record| (&mut frame[..]).write(record))?;
        self.reply(&frame, file)
    }

    pub(super) fn open_verdict(&mut self, frame: &Frame) -> io::Result<Verdict> {
        let (mut record, mut contents) = (&frame[..], [u8::MAX; FRAME]);
        self.session()?.read(&mut contents, |room| record.read(room))?;
        self.connections = contents[1].max(1);
        let verdicts = [Verdict::Taken, Verdict::NotNow, Verdict::NoMemory];
        verdicts.get(usize::from(contents[0])).copied().ok_or(io::ErrorKind::InvalidData.into())
    }

    fn session(&mut self) -> io::Result<&mut Session> {
        self.session.as_mut().ok_or(io::ErrorKind::NotConnected.into())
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

    #[test]
    fn a_damaged_hello_is_refused_or_encodes_back_to_itself() {
        let purpose = Purpose::Segment { channel: 7, serial: 8, len: 9 };
        let first = (Hello { job: [1; 16], from: 2, to: 3, purpose }, [4; 48]);
        let encode = |(hello, greeting): (Hello, Greeting)| frame(&[&hello.encode(), &greeting]);
        assert_eq!(Hello::decode(&encode(first)), Some(first));
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let mut frame = encode(first);
            (0..random.usize(1..4)).for_each(|_| frame[random.usize(..FRAME)] = random.u8(..));
            assert!(Hello::decode(&frame).is_none_or(|decoded| encode(decoded) == frame));
        }
    }
}
