//! A link within a host, over a ring in shared memory.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use mio::{Registry, Token};

use super::interface::Link;
use crate::mesh::socket::Socket;
use crate::shm::Ring;

#[derive(Debug)]
pub(super) struct Local {
    ring: Ring,
    /// Wakes a sleeping peer, and closes when the peer is gone.
    doorbell: Arc<Socket>,
    closed: bool,
}

impl Local {
    pub(super) fn new(ring: Ring, doorbell: Arc<Socket>) -> Self {
        Self { ring, doorbell, closed: false }
    }

    fn wake_peer(&self) {
        // A full socket has wake-ups enough, and a closed one shows when it is next read.
        let _ = self.doorbell.write(&[], &[0]);
    }
}

impl Link for Local {
    fn attach(&self, registry: &Registry, token: Token) -> io::Result<()> {
        self.doorbell.register_for_reading(registry, token)
    }

    fn send(&mut self, head: &[u8], body: &[u8], sleepy: bool) -> io::Result<usize> {
        if self.closed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let mut count = self.ring.write(head, body);
        if count == 0 && sleepy {
            self.ring.writer_bells().0.listen();
            count = self.ring.write(head, body);
        }
        if count > 0 && self.ring.writer_bells().1.ring() {
            self.wake_peer();
        }
        Ok(count)
    }

    fn receive(&mut self, head: &mut [u8], body: &mut [u8], sleepy: bool) -> io::Result<usize> {
        let mut count = self.ring.read(head, body)?;
        if count == 0 && sleepy {
            self.ring.reader_bells().0.listen();
            count = self.ring.read(head, body)?;
        }
        if count == 0 && self.closed {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if count > 0 && self.ring.reader_bells().1.ring() {
            self.wake_peer();
        }
        Ok(count)
    }

    fn woken(&mut self) {
        while !self.closed {
            match self.doorbell.read(&mut [], &mut [0; 64]) {
                Ok(0) => break,
                Ok(_) => {}
                Err(_) => self.closed = true,
            }
        }
    }
}
