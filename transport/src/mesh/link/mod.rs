//! What carries the bytes to one peer. Each kind is a file, and [`choose`] picks one.

mod encrypted;
mod fabric;
mod interface;
#[cfg(test)]
#[allow(unsafe_code)]
mod late;
mod local;
mod loopback;
mod striped;
mod tcp;

use std::sync::Arc;

pub(super) use fabric::Fabric;
pub use fabric::{Provider, Providers};
pub(super) use interface::Link;
pub use interface::Region;
pub(super) use striped::{connections_for, join};

use super::socket::Socket;
use crate::cipher::Session;
use crate::shm::Ring;

/// What a link is made from.
#[derive(Debug)]
pub(super) enum Path {
    /// A TCP connection that has passed the handshake, and its session if the job is encrypted.
    Network(Arc<Socket>, Option<Session>),
    /// A local socket that has passed it, and the memory that came over that.
    Host(Arc<Socket>, Ring),
    /// A TCP connection that has passed it, and whose data libfabric carries.
    Fabric(fabric::Tie),
    /// From a rank to itself.
    Itself,
}

/// Both ends must choose alike.
pub(super) fn choose(path: Path) -> Box<dyn Link> {
    let link: Box<dyn Link> = match path {
        Path::Network(socket, None) => Box::new(tcp::Tcp(socket)),
        Path::Network(socket, Some(session)) => {
            Box::new(encrypted::Encrypted::new(choose(Path::Network(socket, None)), session))
        }
        Path::Host(doorbell, ring) => Box::new(local::Local::new(ring, doorbell)),
        Path::Fabric(tie) => Box::new(tie),
        Path::Itself => Box::<loopback::Loopback>::default(),
    };
    #[cfg(test)]
    let link = Box::new(late::Late::new(link));
    link
}
