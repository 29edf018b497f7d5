//! Receiving from a non-blocking stream, where a message can stop at any byte.

use std::io::{self, Read};

use bytemuck::Pod;

use crate::error::{Error, checked_count};

const READ_BYTES: usize = 16 << 10;

/// Collects bytes as they arrive and hands out whole messages.
///
/// A caller that decodes after every read holds at most one message and one read in memory.
///
/// ```
/// use rankwise_wire::{Decoder, Encoder, Error, Fields};
///
/// fn greeting(fields: &mut Fields) -> Result<(u32, String), Error> {
///     Ok((fields.value()?, fields.str(64)?.to_owned()))
/// }
///
/// let message = Encoder::new().value(7u32).str("hello").into_bytes();
/// let mut decoder = Decoder::new();
/// decoder.feed(&message[..9]);
/// assert_eq!(decoder.decode(greeting)?, None);
/// decoder.feed(&message[9..]);
/// assert_eq!(decoder.decode(greeting)?, Some((7, "hello".to_owned())));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    consumed: usize,
}

/// The outcome of [`Decoder::fill_from`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// This many bytes arrived.
    Read(usize),
    /// Nothing is ready.
    WouldBlock,
    /// The stream ended. It did so inside a message if [`Decoder::buffered`] stays above zero.
    Closed,
}

impl Decoder {
    /// A decoder that holds nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes received but not yet decoded.
    pub fn buffered(&self) -> usize {
        self.buffer.len() - self.consumed
    }

    /// Adds received bytes.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.compact();
        self.buffer.extend_from_slice(bytes);
    }

    /// Reads from `reader` once.
    pub fn fill_from<R: Read + ?Sized>(&mut self, reader: &mut R) -> Result<Fill, Error> {
        let mut room = [0; READ_BYTES];
        loop {
            match reader.read(&mut room) {
                Ok(0) => return Ok(Fill::Closed),
                Ok(count) => {
                    self.feed(&room[..count]);
                    return Ok(Fill::Read(count));
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(Fill::WouldBlock);
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Runs `parse` on the buffered bytes, and consumes what it read if it succeeds.
    ///
    /// If the bytes run out, nothing is consumed and the result is `None`. So `parse` may run many
    /// times for one message, and should have no effect before it has read its last field.
    pub fn decode<T>(
        &mut self,
        parse: impl FnOnce(&mut Fields<'_>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let mut fields = Fields::new(&self.buffer[self.consumed..]);
        match parse(&mut fields) {
            Ok(message) => {
                self.consumed = self.buffer.len() - fields.rest.len();
                self.compact();
                Ok(Some(message))
            }
            Err(Error::Truncated { .. }) if fields.ran_out => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Drops the consumed bytes once they are the larger half, which keeps the cost linear.
    fn compact(&mut self) {
        if self.consumed > self.buffered() {
            self.buffer.drain(..self.consumed);
            self.consumed = 0;
            self.buffer.shrink_to(2 * self.buffer.len().max(READ_BYTES));
        }
    }
}

/// Reads items from bytes in memory, borrowing where it can.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    rest: &'a [u8],
    ran_out: bool,
}

impl<'a> Fields<'a> {
    /// Starts at the first of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, ran_out: false }
    }

    /// The bytes not read yet.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Reads one value.
    pub fn value<T: Pod>(&mut self) -> Result<T, Error> {
        self.bytes(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Reads `count` bytes that have no length before them.
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Error> {
        let Some((bytes, rest)) = self.rest.split_at_checked(count) else {
            self.ran_out = true;
            return Err(Error::Truncated { expected: count, received: self.rest.len() });
        };
        self.rest = rest;
        Ok(bytes)
    }

    /// Reads a `u64` count of at most `limit`.
    pub fn count(&mut self, limit: usize) -> Result<usize, Error> {
        checked_count::<u8>(self.value()?, limit)
    }

    /// Reads a vector of at most `limit_bytes` bytes, without copying it.
    pub fn byte_vec(&mut self, limit_bytes: usize) -> Result<&'a [u8], Error> {
        let count = self.count(limit_bytes)?;
        self.bytes(count)
    }

    /// Reads a string of at most `limit_bytes`.
    pub fn str(&mut self, limit_bytes: usize) -> Result<&'a str, Error> {
        Ok(std::str::from_utf8(self.byte_vec(limit_bytes)?)?)
    }

    /// Reads a vector of at most `limit_elements`.
    pub fn vec<T: Pod>(&mut self, limit_elements: usize) -> Result<Vec<T>, Error> {
        let count = checked_count::<T>(self.value()?, limit_elements)?;
        self.bytes(count * size_of::<T>()).map(bytemuck::pod_collect_to_vec)
    }
}
