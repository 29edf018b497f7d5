//! One link's bytes as messages: their order, acknowledgement and flow control. It does no I/O.
//!
//! Bytes are complete once the peer has acknowledged them. A provider's own completion promises
//! less, and the end of the link, which comes by TCP, could overtake them.

use std::collections::VecDeque;
use std::io::{self, Read};

/// The most bytes that a peer holds unread.
const WINDOW_BYTES: u64 = 1 << 20;
/// The most messages without an acknowledgement, which bounds what a provider has to buffer.
const WINDOW_MESSAGES: usize = 256;
pub(super) const HEADER_BYTES: usize = 32;

/// What a message starts with. One with no bytes after it is a bare acknowledgement.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    /// The receiver's number for the link.
    pub(super) link: u64,
    /// How many bytes were sent before.
    offset: u64,
    /// How many bytes have come the other way, and how many of them have been read.
    arrived: u64,
    read: u64,
}

impl Header {
    pub(super) fn encode(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let words = [self.link, self.offset, self.arrived, self.read].map(u64::to_le_bytes);
        bytes.copy_from_slice(words.as_flattened());
        bytes
    }

    pub(super) fn split(message: &[u8]) -> Option<(Self, &[u8])> {
        let (header, bytes) = message.split_first_chunk::<HEADER_BYTES>()?;
        let [link, offset, arrived, read] =
            std::array::from_fn(|word| u64::from_le_bytes(header.as_chunks().0[word]));
        Some((Self { link, offset, arrived, read }, bytes))
    }
}

#[derive(Debug, Default)]
pub(super) struct Stream {
    sent: u64,
    /// Where the messages end that have no acknowledgement.
    ends: VecDeque<u64>,
    /// How many of the bytes sent the peer has said that it has, and has read.
    theirs: (u64, u64),
    unread: VecDeque<u8>,
    arrived: u64,
    /// What the peer was last told to have arrived, and to have been read.
    told: (u64, u64),
}

impl Stream {
    /// How many bytes may be sent now.
    pub(super) fn credit(&self) -> usize {
        let credit = WINDOW_BYTES - (self.sent - self.theirs.1);
        if self.ends.len() < WINDOW_MESSAGES { credit as usize } else { 0 }
    }

    pub(super) fn incomplete(&self) -> usize {
        (self.sent - self.theirs.0) as usize
    }

    /// Counts a message of `len` bytes as sent, and returns its header.
    pub(super) fn send(&mut self, link: u64, len: usize) -> Header {
        let offset = self.sent;
        self.sent += len as u64;
        self.ends.extend((len > 0).then_some(self.sent));
        self.told = (self.arrived, self.read_so_far());
        Header { link, offset, arrived: self.told.0, read: self.told.1 }
    }

    pub(super) fn owes_acknowledgement(&self) -> bool {
        self.arrived > self.told.0 || self.read_so_far() >= self.told.1 + WINDOW_BYTES / 4
    }

    pub(super) fn accept(&mut self, header: Header, bytes: &[u8]) -> io::Result<()> {
        let is_sound = header.offset == self.arrived
            && self.arrived + bytes.len() as u64 <= self.told.1 + WINDOW_BYTES
            && (self.theirs.0..=self.sent).contains(&header.arrived)
            && (self.theirs.1..=header.arrived).contains(&header.read);
        if !is_sound {
            let reason = "the fabric lost, repeated or damaged a message";
            return Err(io::Error::new(io::ErrorKind::InvalidData, reason));
        }
        self.theirs = (header.arrived, header.read);
        self.ends.drain(..self.ends.partition_point(|&end| end <= header.arrived));
        self.arrived += bytes.len() as u64;
        // A ring touches all of its room, so it must not double past the window.
        let needed = self.unread.len() + bytes.len();
        if needed > self.unread.capacity() {
            self.unread.reserve_exact(needed.next_power_of_two() - self.unread.len());
        }
        self.unread.extend(bytes);
        Ok(())
    }

    /// Fills what it can of `into`, and returns the count.
    pub(super) fn read(&mut self, into: &mut [u8]) -> usize {
        // The queue gives one of its two parts at a time.
        let first = self.unread.read(into).unwrap_or(0);
        first + self.unread.read(&mut into[first..]).unwrap_or(0)
    }

    fn read_so_far(&self) -> u64 {
        self.arrived - self.unread.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(from: &mut Stream, bytes: &[u8]) -> Vec<u8> {
        [&from.send(0, bytes.len()).encode(), bytes].concat()
    }

    fn deliver(to: &mut Stream, message: &[u8]) -> io::Result<()> {
        let (header, bytes) = Header::split(message).unwrap();
        to.accept(header, bytes)
    }

    #[test]
    fn bytes_arrive_in_order_within_the_window_however_the_ends_take_turns() {
        for seed in 0..8 {
            let mut random = fastrand::Rng::with_seed(seed);
            let data = Vec::from_iter(0..251).repeat(12_000);
            let (mut writer, mut reader) = (Stream::default(), Stream::default());
            let (mut there, mut back) = (VecDeque::new(), VecDeque::new());
            let (mut sent, mut read, mut received) = (0, 0, vec![0; data.len()]);
            for turn in 0.. {
                assert!(turn < 1_000_000 && reader.unread.len() as u64 <= WINDOW_BYTES);
                let len = 1 << random.u32(..17);
                match random.u8(..8) {
                    0..3 if sent < data.len() && writer.credit() > 0 => {
                        let len = writer.credit().min(len).min(data.len() - sent);
                        there.push_back(message(&mut writer, &data[sent..][..len]));
                        sent += len;
                    }
                    3..5 => {
                        there.pop_front().iter().for_each(|it| deliver(&mut reader, it).unwrap())
                    }
                    5 if reader.owes_acknowledgement() => back.push_back(message(&mut reader, &[])),
                    6 => back.pop_front().iter().for_each(|it| deliver(&mut writer, it).unwrap()),
                    7 => read += reader.read(&mut received[read..data.len().min(read + len)]),
                    _ => {}
                }
                assert!(sent - writer.incomplete() <= read + reader.unread.len());
                if read == data.len() && writer.incomplete() == 0 {
                    break;
                }
            }
            assert!(received == data);
        }
    }

    #[test]
    fn a_lost_or_repeated_message_or_one_without_credit_is_an_error() {
        let (mut writer, mut reader) = (Stream::default(), Stream::default());
        let [first, second] = [b"a", b"b"].map(|bytes| message(&mut writer, bytes));
        assert!(deliver(&mut reader, &second).is_err());
        deliver(&mut reader, &first).unwrap();
        assert!(deliver(&mut reader, &first).is_err());
        deliver(&mut reader, &second).unwrap();
        let too_long = message(&mut writer, &vec![0; WINDOW_BYTES as usize - 1]);
        assert!(deliver(&mut reader, &too_long).is_err());
        let acknowledgement = message(&mut reader, &[]);
        assert!(deliver(&mut Stream::default(), &acknowledgement).is_err());
    }
}
