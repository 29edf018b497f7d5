//! Which user of this host is at the other end of a TCP connection, by Linux's `sock_diag`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};

use rankwise_wire::Encoder;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};

const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: u32 = 72;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const TCP_LISTEN: u8 = 10;

/// The other end of a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// A process of the user that this one runs as.
    SameUser,
    /// A process of the user with this id.
    OtherUser(u32),
    /// A process of this host that has closed its end, so that its user is not known.
    Gone,
    /// No process of this host and network namespace.
    Elsewhere,
}

/// Which users of this host are let in. It says nothing about other hosts, and has no effect on
/// a system that cannot [identify a peer](identify_peer).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Users {
    /// The one that this process runs as.
    Own,
    /// All of them.
    All,
}

/// Asks the kernel who made the accepted connection that has these two ends.
///
/// The error is of the kind `Unsupported` on a system that cannot tell.
///
/// ```
/// use rankwise_transport::net::{Peer, identify_peer};
/// use std::net::{TcpListener, TcpStream};
///
/// let listener = TcpListener::bind("127.0.0.1:0")?;
/// let _client = TcpStream::connect(listener.local_addr()?)?;
/// let (stream, peer) = listener.accept()?;
/// if let Ok(found) = identify_peer(stream.local_addr()?, peer) {
///     assert_eq!(found, Peer::SameUser);
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn identify_peer(local: SocketAddr, peer: SocketAddr) -> io::Result<Peer> {
    Sockets::open()?.peer(local, peer)
}

/// The id of the user that this process runs as.
pub(crate) fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The other user of this host, if any, whose listener `stream` has reached.
pub(crate) fn other_listener(stream: &TcpStream) -> Option<u32> {
    let (local, server) = (stream.local_addr().ok()?, stream.peer_addr().ok()?);
    let sockets = is_on_this_host(local, server).then(Sockets::open)?.ok()?;
    sockets.listener(server).ok()??.user.filter(|&user| user != own_user())
}

/// Turns away the TCP connections of all but some [`Users`] of this host.
#[derive(Debug)]
pub(crate) struct UserCheck {
    /// Opened beforehand, so that the check works when descriptors have run out.
    sockets: Option<Sockets>,
}

impl UserCheck {
    pub(crate) fn new(users: Users) -> io::Result<Self> {
        match (users == Users::Own).then(Sockets::open).transpose() {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(Self { sockets: None }),
            sockets => Ok(Self { sockets: sockets? }),
        }
    }

    /// Both ends must have taken the connection. Another user's gives `PermissionDenied`.
    pub(crate) fn check(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let Some(sockets) = &self.sockets else { return Ok(()) };
        let peer = rustix::net::getpeername(socket)?.ok_or(io::ErrorKind::NotConnected)?;
        match sockets.peer(rustix::net::getsockname(socket)?.try_into()?, peer.try_into()?) {
            Ok(Peer::SameUser | Peer::Elsewhere) => Ok(()),
            Ok(Peer::OtherUser(user)) => {
                let reason = format!("turned away a process of user {user}");
                Err(io::Error::new(io::ErrorKind::PermissionDenied, reason))
            }
            Ok(Peer::Gone) => Err(io::ErrorKind::ConnectionReset.into()),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// The kernel's table of TCP sockets.
#[derive(Debug)]
struct Sockets(OwnedFd);

struct Entry {
    is_listener: bool,
    /// `None` if no process holds it.
    user: Option<u32>,
}

impl Sockets {
    fn open() -> io::Result<Self> {
        use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};

        let (kind, protocol) = (SocketType::DGRAM, Some(netlink::SOCK_DIAG));
        match socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol) {
            Ok(socket) => Ok(Self(socket)),
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                Err(error.into())
            }
            Err(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn peer(&self, local: SocketAddr, peer: SocketAddr) -> io::Result<Peer> {
        let is_here = is_on_this_host(local, peer);
        match self.find(peer, local)?.filter(|entry| !entry.is_listener) {
            Some(Entry { user: Some(user), .. }) if user == own_user() => Ok(Peer::SameUser),
            Some(Entry { user: Some(user), .. }) => Ok(Peer::OtherUser(user)),
            Some(Entry { user: None, .. }) => Ok(Peer::Gone),
            None if self.find(local, peer)?.is_some() => {
                Ok(if is_here { Peer::Gone } else { Peer::Elsewhere })
            }
            // After a reset neither end is listed, but a kernel without the table lists nothing.
            None if self.lists_anything()? => Ok(Peer::Gone),
            None => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn listener(&self, address: SocketAddr) -> io::Result<Option<Entry>> {
        let anyone: IpAddr = match address.ip().to_canonical() {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        self.find(address, (anyone, 0).into())
    }

    fn lists_anything(&self) -> io::Result<bool> {
        let probe = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        Ok(self.listener(probe.local_addr()?)?.is_some())
    }

    /// The socket that is bound to `own` and connected to `other`, or else listens on `own`.
    fn find(&self, own: SocketAddr, other: SocketAddr) -> io::Result<Option<Entry>> {
        let family = if own.ip().to_canonical().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let interface = if let SocketAddr::V6(own) = own { own.scope_id() } else { 0 };
        // A `nlmsghdr` and an `inet_diag_req_v2`, for any state and any cookie.
        let mut request = Encoder::new();
        request.bytes(&REQUEST_BYTES.to_ne_bytes()).bytes(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        request.bytes(&NLM_F_REQUEST.to_ne_bytes()).bytes(&[0; 8]);
        request.bytes(&[family as u8, libc::IPPROTO_TCP as u8, 0, 0]).bytes(&[0xff; 4]);
        request.bytes(&own.port().to_be_bytes()).bytes(&other.port().to_be_bytes());
        request.bytes(&octets(own.ip())).bytes(&octets(other.ip()));
        request.bytes(&interface.to_ne_bytes()).bytes(&[0xff; 8]);
        // The kernel has queued its answer by the time that `send` returns.
        let mut reply = [0; 512];
        retry_on_intr(|| rustix::net::send(&self.0, request.as_bytes(), SendFlags::empty()))
            .and_then(|_| rustix::net::recv(&self.0, &mut reply[..], RecvFlags::DONTWAIT))
            .map_err(|error| match error {
                Errno::NOMEM | Errno::NOBUFS => io::Error::from(error),
                _ => io::ErrorKind::Unsupported.into(),
            })?;

        // An `inet_diag_msg`, or else an error's number.
        let word = |at| u32::from_ne_bytes(std::array::from_fn(|i| reply[HEADER_BYTES + at + i]));
        if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
            let is_absent = word(0).wrapping_neg() == libc::ENOENT as u32;
            return if is_absent { Ok(None) } else { Err(io::ErrorKind::Unsupported.into()) };
        }
        let (state, user, inode) = (reply[HEADER_BYTES + 1], word(64), word(68));
        Ok(Some(Entry { is_listener: state == TCP_LISTEN, user: (inode != 0).then_some(user) }))
    }
}

fn is_on_this_host(local: SocketAddr, other: SocketAddr) -> bool {
    let is_loopback = |end: SocketAddr| end.ip().to_canonical().is_loopback();
    is_loopback(local) || is_loopback(other) || other.ip() == local.ip()
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip.to_canonical() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A caller chooses its own address, and is not listed if it is bound to an interface.
    #[test]
    fn whoever_reaches_loopback_is_on_this_host() {
        let is_here = |a: &str, b: &str| is_on_this_host(a.parse().unwrap(), b.parse().unwrap());
        assert!(is_here("127.0.0.1:1", "192.0.2.1:2") && is_here("[::1]:1", "[2001:db8::1]:2"));
        assert!(!is_here("192.0.2.9:1", "192.0.2.1:2"));
    }
}
