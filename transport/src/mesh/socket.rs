//! A non-blocking socket that a forked child does not inherit.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, RecvFlags};

use crate::sys::{fork, os};

/// How a connection that was open came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// By its other end, in good order.
    Closed,
    /// By anything on its path.
    Reset,
    /// The kernel gave up waiting for an answer.
    Silent,
}

impl Ending {
    pub(super) fn of(error: ErrorKind) -> Self {
        match error {
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe => Self::Closed,
            ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted => Self::Reset,
            // A time-out is reported as the last ICMP error, if there was one.
            _ => Self::Silent,
        }
    }
}

/// Reads and writes return 0 when they would block; the end of the stream is an error.
#[derive(Debug)]
pub(super) struct Socket(OwnedFd);

impl Socket {
    pub(super) fn new(fd: OwnedFd) -> Self {
        fork::register(fd.as_raw_fd());
        Self(fd)
    }

    /// Starts connecting. Until that is done, writes return 0.
    pub(super) fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::new(mio::net::TcpStream::connect(address)?.into());
        socket.send_at_once()?;
        Ok(socket)
    }

    pub(super) fn send_at_once(&self) -> io::Result<()> {
        Ok(net::sockopt::set_tcp_nodelay(&self.0, true)?)
    }

    pub(super) fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&self.0.as_raw_fd()), token, interest)
    }

    pub(super) fn register_for_reading(&self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.0.as_raw_fd()), token, Interest::READABLE)
    }

    pub(super) fn deregister(&self, registry: &Registry) -> io::Result<()> {
        registry.deregister(&mut SourceFd(&self.0.as_raw_fd()))
    }

    pub(super) fn write(&self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let parts = [IoSlice::new(head), IoSlice::new(body)];
        or_zero(|| os::send(self.as_fd(), &parts, None))
    }

    pub(super) fn write_with_file(
        &self,
        bytes: &[u8],
        file: Option<BorrowedFd<'_>>,
    ) -> io::Result<usize> {
        or_zero(|| os::send(self.as_fd(), &[IoSlice::new(bytes)], file))
    }

    /// `head` and `body` must not both be empty.
    pub(super) fn read(&self, head: &mut [u8], body: &mut [u8]) -> io::Result<usize> {
        or_zero(|| {
            not_ended(if head.is_empty() {
                net::recv(&self.0, &mut *body, RecvFlags::empty())?.0
            } else {
                let parts = &mut [IoSliceMut::new(head), IoSliceMut::new(body)];
                net::recvmsg(&self.0, parts, &mut Default::default(), RecvFlags::empty())?.bytes
            })
        })
    }

    pub(super) fn read_with_file(
        &self,
        into: &mut [u8],
        file: &mut Option<OwnedFd>,
    ) -> io::Result<usize> {
        or_zero(|| {
            let (count, attached) = os::receive_with_file(self.as_fd(), into)?;
            *file = attached.or(file.take());
            not_ended(count)
        })
    }

    pub(super) fn is_connected(&self) -> bool {
        net::getpeername(&self.0).is_ok()
    }

    /// For a listener: whether a connection waits.
    pub(super) fn is_readable(&self) -> bool {
        let mut sockets = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::event::poll(&mut sockets, Some(&Timespec::default())) == Ok(1)
    }

    pub(super) fn reset_on_drop(&self) {
        let _already_closed = net::sockopt::set_socket_linger(&self.0, Some(Duration::ZERO));
    }

    pub(super) fn shut_down(&self, how: net::Shutdown) {
        let _already_closed = net::shutdown(&self.0, how);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        fork::unregister(self.0.as_raw_fd());
    }
}

fn not_ended(count: usize) -> io::Result<usize> {
    if count == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}

fn or_zero(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        return match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            result => result,
        };
    }
}
