//! Unix systems other than Linux: shared memory reports itself unsupported, so TCP serves.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

pub(crate) fn create_sealed(_: usize) -> io::Result<OwnedFd> {
    Err(ErrorKind::Unsupported.into())
}

pub(crate) fn check_sealed(_: BorrowedFd<'_>, _: usize) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

pub(crate) fn futex_wait(_: &AtomicU32, _: u32, _: Duration) {}

pub(crate) fn futex_wake_all(_: &AtomicU32) {}

pub(crate) fn listen_local(_: &[u8]) -> io::Result<OwnedFd> {
    Err(ErrorKind::Unsupported.into())
}

pub(crate) fn connect_local(_: &[u8]) -> io::Result<OwnedFd> {
    Err(ErrorKind::Unsupported.into())
}

pub(crate) fn hold_name(_: &[u8]) -> io::Result<OwnedFd> {
    Err(ErrorKind::Unsupported.into())
}

pub(crate) fn is_name_held(_: &[u8]) -> io::Result<bool> {
    Err(ErrorKind::Unsupported.into())
}

pub(crate) fn accept(listener: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let socket = rustix::net::accept(listener)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

pub(crate) fn peer_is_same_user(_: BorrowedFd<'_>) -> bool {
    false
}

pub(crate) fn send(
    socket: BorrowedFd<'_>,
    parts: &[IoSlice<'_>],
    _: Option<BorrowedFd<'_>>,
) -> io::Result<usize> {
    Ok(rustix::io::writev(socket, parts)?)
}

pub(crate) fn receive_with_file(
    socket: BorrowedFd<'_>,
    into: &mut [u8],
) -> io::Result<(usize, Option<OwnedFd>)> {
    Ok((rustix::io::read(socket, into)?, None))
}

pub(crate) fn unacknowledged(_: BorrowedFd<'_>) -> usize {
    0
}

pub(crate) fn probe_host(socket: BorrowedFd<'_>, _: Duration) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_keepalive(socket, true)?)
}

pub(crate) fn limit_retransmission(_: BorrowedFd<'_>, _: Option<Duration>) -> io::Result<()> {
    Ok(())
}

pub(crate) fn set_low_water_mark(_: BorrowedFd<'_>, _: usize) {}

pub(crate) fn cpu_mask() -> Vec<u8> {
    Vec::new()
}
