//! A stream of bytes in each direction, as Noise's transport messages.
//!
//! A record is two messages: a length of two bytes, then that many bytes. Were the length in the
//! clear, altering it could leave the reader waiting for bytes that never come.

use std::{fmt, io};

use snow::TransportState;

use super::error::Error;
use super::queue::Queue;

const TAG: usize = 16;
const HEADER: usize = 2 + TAG;
/// The most bytes in a record: the whole cache lines that fit one message of Noise.
pub const MAX_RECORD_BYTES: usize = (64 << 10) - 64;
/// How many bytes a record adds to its contents.
pub const RECORD_OVERHEAD: usize = HEADER + TAG;
/// A key seals under 2 GiB, far from where AES-GCM's guarantees wear thin.
pub(super) const MESSAGES_PER_KEY: u64 = 1 << 16;
/// One read takes in a header along with a short record.
const READ_AHEAD: usize = 4 << 10;

/// One end of a connection whose other end has proved the key.
///
/// It does no I/O: [`flush`](Self::flush) and [`read`](Self::read) are given a function that does.
/// Anyone on the path can end a connection, so its end proves nothing about the other side.
pub struct Session {
    noise: Box<TransportState>,
    unsent: Queue,
    unopened: Queue,
    /// The rest of a record that was longer than its reader wanted.
    unread: Queue,
    /// The length of the record whose header has been opened.
    announced: Option<usize>,
    is_tampered: bool,
}

impl Session {
    pub(super) fn new(noise: Box<TransportState>) -> Self {
        let (unsent, unopened, unread) = Default::default();
        Self { noise, unsent, unopened, unread, announced: None, is_tampered: false }
    }

    /// Seals `bytes`, and holds them until they are [flushed](Self::flush). It takes any amount, so
    /// the limit on [`unsent`](Self::unsent) is the caller's to keep.
    pub fn seal(&mut self, bytes: &[u8]) {
        for record in bytes.chunks(MAX_RECORD_BYTES) {
            self.seal_message(&(record.len() as u16).to_be_bytes());
            self.seal_message(record);
        }
    }

    fn seal_message(&mut self, bytes: &[u8]) {
        let sealed = self.noise.write_message(bytes, self.unsent.room(bytes.len() + TAG));
        self.unsent.push(sealed.expect("it fits, and nonces last for centuries"));
        if self.noise.sending_nonce().is_multiple_of(MESSAGES_PER_KEY) {
            self.noise.rekey_outgoing();
        }
    }

    /// How many sealed bytes have yet to be flushed.
    pub fn unsent(&self) -> usize {
        self.unsent.bytes().len()
    }

    /// Gives sealed bytes to `sink`, which returns how many it took, until none are left or it
    /// takes none. After an error of the sink's, such as `WouldBlock`, it can be called again.
    pub fn flush(&mut self, mut sink: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        while self.unsent() > 0 {
            match sink(self.unsent.bytes())? {
                0 => break,
                count => self.unsent.pop(count),
            }
        }
        Ok(())
    }

    /// Puts the next bytes of the stream in `into`, and returns their count. It asks `source` for
    /// sealed bytes only while it has no whole record, and returns 0 if that gives none.
    ///
    /// After an error of the source's it can be called again. [`Error::Tampered`] is final, though
    /// the other direction still works.
    pub fn read(
        &mut self,
        into: &mut [u8],
        mut source: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        while self.unread.bytes().is_empty() && !into.is_empty() {
            if self.is_tampered {
                return Err(Error::Tampered.into());
            }
            let needed = self.announced.map_or(HEADER, |len| len + TAG);
            if let missing @ 1.. = needed.saturating_sub(self.unopened.bytes().len()) {
                // Where records are long, the next one is read along with this.
                match source(self.unopened.room(missing + needed.max(READ_AHEAD)))? {
                    0 => return Ok(0),
                    count => self.unopened.push(count),
                }
                continue;
            }
            match self.open_message(into) {
                Ok(0) => {}
                Ok(count) => return Ok(count),
                Err(_) => self.is_tampered = true,
            }
        }
        let count = into.len().min(self.unread.bytes().len());
        into[..count].copy_from_slice(&self.unread.bytes()[..count]);
        self.unread.pop(count);
        Ok(count)
    }

    /// Opens the next message, all of which has come. Returns how much went straight to `into`.
    fn open_message(&mut self, into: &mut [u8]) -> Result<usize, snow::Error> {
        let mut header = [0; 2];
        let (len, target) = match self.announced {
            None => (header.len(), &mut header[..]),
            Some(len) if len <= into.len() => (len, &mut into[..len]),
            Some(len) => (len, self.unread.room(len)),
        };
        self.noise.read_message(&self.unopened.bytes()[..len + TAG], target)?;
        self.unopened.pop(len + TAG);
        if self.noise.receiving_nonce().is_multiple_of(MESSAGES_PER_KEY) {
            self.noise.rekey_incoming();
        }
        match self.announced.take() {
            None => self.announced = Some(u16::from_be_bytes(header).into()),
            Some(len) if len <= into.len() => return Ok(len),
            Some(len) => self.unread.push(len),
        }
        Ok(0)
    }

    /// How many bytes have come from the source and not been read, be they sealed or open.
    pub fn held(&self) -> usize {
        self.unopened.bytes().len() + self.unread.bytes().len()
    }

    /// Whether an end of the source here would cut a record short.
    pub(super) fn is_within_record(&self) -> bool {
        self.announced.is_some() || !self.unopened.bytes().is_empty()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}
