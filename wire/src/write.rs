//! Sending over a blocking stream.

use std::io::{self, IoSlice, Write};

use bytemuck::Pod;

use crate::Error;

/// Messages up to this size are joined on the stack, so that they take one write even where the
/// writer has no vectored form.
const JOINED_BYTES: usize = 256;

/// Sends items over any [`Write`]. Nothing is flushed.
pub trait WireWrite: Write {
    /// Sends the bytes of one value.
    fn send_value<T: Pod>(&mut self, value: T) -> Result<(), Error> {
        self.send_bytes(bytemuck::bytes_of(&value))
    }

    /// Sends bytes with no length before them.
    fn send_bytes(&mut self, bytes: &[u8]) -> Result<(), Error> {
        Ok(self.write_all(bytes)?)
    }

    /// Sends a `u64` count of bytes, then the text.
    fn send_str(&mut self, text: &str) -> Result<(), Error> {
        self.send_vec(text.as_bytes())
    }

    /// Sends a `u64` count of elements, then the elements.
    fn send_vec<T: Pod>(&mut self, elements: &[T]) -> Result<(), Error> {
        self.send_more(&(elements.len() as u64).to_le_bytes(), bytemuck::cast_slice(elements))
    }

    /// Sends a header and the payload that follows it in one write, without copying a large
    /// payload. On a socket with no Nagle delay the header then needs no packet of its own.
    fn send_more(&mut self, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        let total = header.len() + payload.len();
        if total <= JOINED_BYTES {
            let mut joined = [0; JOINED_BYTES];
            joined[..header.len()].copy_from_slice(header);
            joined[header.len()..total].copy_from_slice(payload);
            return self.send_bytes(&joined[..total]);
        }
        let mut parts = &mut [IoSlice::new(header), IoSlice::new(payload)][..];
        while !parts.is_empty() {
            match self.write_vectored(parts) {
                Ok(0) => return Err(Error::Io(io::ErrorKind::WriteZero.into())),
                Ok(written) => IoSlice::advance_slices(&mut parts, written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl<W: Write + ?Sized> WireWrite for W {}
