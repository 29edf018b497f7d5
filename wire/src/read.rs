//! Receiving from a blocking stream.

use std::io::{self, Read};

use bytemuck::Pod;

use crate::error::{Error, checked_count};

/// A vector starts at this size and doubles as data arrives, so a false length costs little.
const FIRST_BYTES: usize = 64 << 10;

/// Receives items from any [`Read`]. After an error the position in the stream is unknown.
pub trait WireRead: Read {
    /// Receives one value.
    fn recv_value<T: Pod>(&mut self) -> Result<T, Error> {
        let mut value = T::zeroed();
        self.recv_bytes(bytemuck::bytes_of_mut(&mut value))?;
        Ok(value)
    }

    /// Fills `bytes` with a run that has no length before it.
    fn recv_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        match fill(self, bytes)? {
            received if received == bytes.len() => Ok(()),
            0 => Err(Error::Closed),
            received => Err(Error::Truncated { expected: bytes.len(), received }),
        }
    }

    /// Receives a string of at most `limit_bytes`.
    fn recv_string(&mut self, limit_bytes: usize) -> Result<String, Error> {
        String::from_utf8(self.recv_vec(limit_bytes)?).map_err(|error| error.utf8_error().into())
    }

    /// Receives a vector of at most `limit_elements`.
    fn recv_vec<T: Pod>(&mut self, limit_elements: usize) -> Result<Vec<T>, Error> {
        let count = checked_count::<T>(self.recv_value()?, limit_elements)?;
        let mut elements = Vec::new();
        while elements.len() < count {
            let done = elements.len();
            let step = done.max(FIRST_BYTES.div_ceil(size_of::<T>())).min(count - done);
            elements.try_reserve_exact(step).map_err(io::Error::from)?;
            elements.resize(done + step, T::zeroed());
            let room: &mut [u8] = bytemuck::cast_slice_mut(&mut elements[done..]);
            let received = fill(self, room)?;
            if received < room.len() {
                return Err(Error::Truncated {
                    expected: count * size_of::<T>(),
                    received: done * size_of::<T>() + received,
                });
            }
        }
        Ok(elements)
    }
}

impl<R: Read + ?Sized> WireRead for R {}

/// Reads until `room` is full or the stream ends, and returns how much arrived.
fn fill<R: Read + ?Sized>(reader: &mut R, room: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < room.len() {
        match reader.read(&mut room[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
