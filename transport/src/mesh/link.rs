//! A byte stream to one peer, over whatever carries it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;

use mio::{Registry, Token};

use super::socket::Socket;
use crate::shm::Ring;
use crate::sys::os;

const LOOPBACK_BYTES: usize = 256 << 10;

/// Reads and writes return 0 when they would block.
#[derive(Debug)]
pub(super) enum Link {
    Tcp(Socket),
    /// The socket wakes a sleeping peer, and closes when the peer is gone.
    Shared {
        ring: Ring,
        doorbell: Socket,
        closed: bool,
    },
    /// From a rank to itself.
    Loopback(VecDeque<u8>),
}

impl Link {
    pub(super) fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        match self {
            Self::Tcp(socket) => socket.register(registry, token),
            Self::Shared { doorbell, .. } => doorbell.register_for_reading(registry, token),
            Self::Loopback(_) => Ok(()),
        }
    }

    /// With `sleepy`, a write that would block asks the peer for a wake-up.
    pub(super) fn write(&mut self, head: &[u8], body: &[u8], sleepy: bool) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => socket.write(head, body),
            Self::Shared { closed: true, .. } => Err(ErrorKind::BrokenPipe.into()),
            Self::Shared { ring, doorbell, .. } => {
                let mut count = ring.write(head, body);
                if count == 0 && sleepy {
                    ring.writer_bells().0.listen();
                    count = ring.write(head, body);
                }
                if count > 0 && ring.writer_bells().1.ring() {
                    press(doorbell);
                }
                Ok(count)
            }
            Self::Loopback(queue) => {
                let before = queue.len();
                for part in [head, body] {
                    queue.extend(&part[..part.len().min(LOOPBACK_BYTES - queue.len())]);
                }
                Ok(queue.len() - before)
            }
        }
    }

    /// With `sleepy`, a read that would block asks the peer for a wake-up.
    pub(super) fn read(
        &mut self,
        head: &mut [u8],
        body: &mut [u8],
        sleepy: bool,
    ) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => socket.read(head, body),
            Self::Shared { ring, doorbell, closed } => {
                let mut count = ring.read(head, body)?;
                if count == 0 && sleepy {
                    ring.reader_bells().0.listen();
                    count = ring.read(head, body)?;
                }
                if count == 0 && *closed {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                if count > 0 && ring.reader_bells().1.ring() {
                    press(doorbell);
                }
                Ok(count)
            }
            Self::Loopback(queue) => queue.read(if head.is_empty() { body } else { head }),
        }
    }

    /// A ring needs no such hint: it is written in large pieces, not in packets.
    pub(super) fn wake_only_for(&self, bytes: usize) {
        if let Self::Tcp(socket) = self {
            os::set_low_water_mark(socket.as_fd(), bytes);
        }
    }

    /// Takes in the wake-ups that the poller reported.
    pub(super) fn answer_doorbell(&mut self) {
        if let Self::Shared { doorbell, closed, .. } = self {
            while !*closed {
                match doorbell.read(&mut [], &mut [0; 64]) {
                    Ok(0) => break,
                    Ok(_) => {}
                    Err(_) => *closed = true,
                }
            }
        }
    }

    /// Whether closing now could lose bytes that were written.
    pub(super) fn is_in_flight(&self) -> bool {
        // What is written to a connection that has been reset stays unacknowledged for good.
        matches!(self, Self::Tcp(socket) if os::unacknowledged(socket.as_fd()) > 0 && socket.is_connected())
    }
}

fn press(doorbell: &Socket) {
    // A full socket has wake-ups enough, and a closed one shows when it is next read.
    let _ = doorbell.write(&[], &[0]);
}
