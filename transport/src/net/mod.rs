//! Blocking TCP with deadlines: listen, connect, accept, `host:port` parsing, and who a peer is.

mod deadline;
mod error;
mod host_port;
mod user;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

pub use deadline::deadline_after;
pub(crate) use deadline::{Backoff, Timed, time_left};
pub use error::NetError;
pub use host_port::HostPort;
pub use user::{Peer, Users, identify_peer};
pub(crate) use user::{UserCheck, other_listener, own_user};

pub use crate::sys::host::interface_address;
pub(crate) use crate::sys::host::reaches_other_hosts;

/// One try at one address. A longer one would let a dead address use up the others' time.
const CONNECT_TRY: Duration = Duration::from_secs(4);

/// Listens with the largest backlog that the system allows. Port 0 picks a free port.
///
/// `[::]` takes IPv4 connections too, and becomes `0.0.0.0` on a host without IPv6.
pub fn listen(address: SocketAddr) -> Result<TcpListener, NetError> {
    listen_in(address.ip(), address.port()..=address.port())
}

/// Like [`listen`], on the first free port of `ports`.
pub fn listen_in(ip: IpAddr, ports: RangeInclusive<u16>) -> Result<TcpListener, NetError> {
    let mut cause = io::Error::new(io::ErrorKind::InvalidInput, "the range holds no port");
    for port in ports.clone() {
        let bound = bind((ip, port).into()).or_else(|error| {
            if ip == Ipv6Addr::UNSPECIFIED && error.kind() != io::ErrorKind::AddrInUse {
                return bind((Ipv4Addr::UNSPECIFIED, port).into());
            }
            Err(error)
        });
        match bound {
            Ok(listener) => return Ok(listener),
            Err(error) => cause = error,
        }
        if cause.kind() != io::ErrorKind::AddrInUse {
            break;
        }
    }
    let mut address = SocketAddr::new(ip, *ports.start()).to_string();
    if ports.start() != ports.end() {
        address += &format!("-{}", ports.end());
    }
    Err(NetError::Listen { address, cause: cause.into() })
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // A restarted job must get its port back while old connections sit in TIME_WAIT.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, i32::MAX)?;
    Ok(socket.into())
}

/// Connects, with no Nagle delay. The listener may start later and its name may appear later, so
/// every failure is retried until `deadline`; there is always one try.
pub fn connect(address: &HostPort, deadline: Instant) -> Result<TcpStream, NetError> {
    let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(200));
    loop {
        let error = match connect_once(address, deadline) {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        if !backoff.pause(deadline) {
            return Err(NetError::Connect { address: address.clone(), cause: error.into() });
        }
    }
}

fn connect_once(address: &HostPort, deadline: Instant) -> io::Result<TcpStream> {
    let mut last = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    for candidate in address.resolve()? {
        let limit = time_left(deadline).clamp(Duration::from_millis(250), CONNECT_TRY);
        match TcpStream::connect_timeout(&candidate, limit) {
            // With nobody on a local port, the kernel can pick that same port as the source.
            Ok(stream) if stream.local_addr()? == candidate => {
                sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
                last = io::ErrorKind::ConnectionRefused.into();
            }
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => last = error,
        }
    }
    Err(last)
}

/// Accepts one blocking connection with no Nagle delay. The listener is left non-blocking.
pub fn accept(
    listener: &TcpListener,
    deadline: Instant,
) -> Result<(TcpStream, SocketAddr), NetError> {
    use io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};

    let failed = |error: io::Error| NetError::Accept(error.into());
    listener.set_nonblocking(true).map_err(failed)?;
    loop {
        match listener.accept() {
            Ok((stream, peer)) => {
                stream.set_nonblocking(false).map_err(failed)?;
                stream.set_nodelay(true).map_err(failed)?;
                return Ok((stream, peer));
            }
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted | ConnectionAborted) => {}
            Err(error) => return Err(failed(error)),
        }
        let left = time_left(deadline);
        if left.is_zero() {
            return Err(NetError::AcceptTimeout);
        }
        let limit = Timespec::try_from(left).ok();
        match rustix::event::poll(&mut [PollFd::new(listener, PollFlags::IN)], limit.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(failed(error.into())),
        }
    }
}
