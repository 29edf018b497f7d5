//! One connection of the control channel.

use std::io::{self, ErrorKind};

use rustix::net::Shutdown;

use super::socket::Socket;
use crate::cipher::{MAX_RECORD_BYTES, Session};

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) socket: Socket,
    /// `None` in a job that is not encrypted.
    pub(super) session: Option<Session>,
    pub(super) peer: usize,
    pub(super) incoming: Vec<u8>,
    pub(super) outgoing: Vec<u8>,
    /// Whether its closing, unannounced, means that the peer died.
    pub(super) ready: bool,
    /// It takes no more frames, and ends once both sides have written what they had.
    pub(super) is_retired: bool,
    /// The kernel reports an error once, so after a write has taken it a read sees a plain close.
    pub(super) write_error: Option<ErrorKind>,
}

impl Connection {
    /// Adds to `incoming`, and says whether anything had come. A retired connection discards it.
    pub(super) fn read(&mut self) -> io::Result<bool> {
        let mut chunk = [0; 16 << 10];
        let source = |room: &mut [u8]| self.socket.read(&mut [], room);
        let count = match &mut self.session {
            _ if self.is_retired => return Ok(source(&mut chunk)? > 0),
            Some(session) => session.read(&mut chunk, source)?,
            None => source(&mut chunk)?,
        };
        self.incoming.extend(&chunk[..count]);
        Ok(count > 0)
    }

    /// Writes what the socket takes. With `last`, ends the stream once it is written.
    pub(super) fn flush(&mut self, last: bool) {
        let is_written = self.write().unwrap_or_else(|error| {
            // Reading tells what happened, after whatever the peer said first.
            self.write_error.get_or_insert(error.kind());
            self.outgoing.clear();
            true
        });
        if is_written && (last || self.is_retired) {
            self.socket.shut_down(Shutdown::Write);
        }
    }

    /// Says whether all has been written.
    fn write(&mut self) -> io::Result<bool> {
        let sink = |bytes: &[u8]| self.socket.write(&[], bytes);
        loop {
            if let Some(session) = &mut self.session {
                session.flush(sink)?;
                if session.unsent() > 0 {
                    return Ok(false);
                }
            }
            let count = match &mut self.session {
                _ if self.outgoing.is_empty() => return Ok(true),
                Some(session) => {
                    let count = self.outgoing.len().min(MAX_RECORD_BYTES);
                    session.seal(&self.outgoing[..count]);
                    count
                }
                None => sink(&self.outgoing)?,
            };
            if count == 0 {
                return Ok(false);
            }
            self.outgoing.drain(..count);
        }
    }

    /// From here on its end says nothing about the peer.
    pub(super) fn retire(&mut self) {
        (self.is_retired, self.ready) = (true, false);
    }
}
