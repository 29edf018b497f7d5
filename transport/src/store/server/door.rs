//! Decides whether a new connection is served.

use std::io;

use mio::net::TcpStream;

use crate::clues::Clues;
use crate::net::{Peer, Sockets, Users};

pub(super) struct Door {
    /// Opened beforehand, so that the check works when descriptors have run out.
    sockets: Option<Sockets>,
    pub(super) clues: Clues,
}

impl Door {
    pub(super) fn new(users: Users, clues: Clues) -> io::Result<Self> {
        let sockets = match (users == Users::Own).then(Sockets::open).transpose() {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => None,
            sockets => sockets?,
        };
        Ok(Self { sockets, clues })
    }

    pub(super) fn check(&self, stream: &TcpStream) -> io::Result<()> {
        let Some(sockets) = &self.sockets else { return Ok(()) };
        match sockets.peer(stream.local_addr()?, stream.peer_addr()?) {
            Ok(Peer::SameUser | Peer::Elsewhere) => Ok(()),
            Ok(Peer::OtherUser(user)) => {
                self.clues.add(format!("the store turned away a process of user {user}"));
                Err(io::ErrorKind::PermissionDenied.into())
            }
            Ok(Peer::Gone) => Err(io::ErrorKind::NotConnected.into()),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
            Err(error) => Err(error),
        }
    }
}
