//! What passes between the service thread and the rest of the rank.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;
use std::{fmt, io};

use super::handshake::{Exchange, Purpose};
use super::inbox::Inbox;
use super::link::Fabric;
use crate::cipher::Key;
use crate::lock;
use crate::net::{UserCheck, Users};
use crate::rendezvous::Member;
use crate::sys::fork::Birth;
use crate::sys::os;

#[derive(Debug)]
pub(super) enum Command {
    Dial(usize, Purpose),
    Send(usize, Vec<u8>),
    Relay(usize, Vec<u8>),
    Broadcast(Vec<u8>),
    /// Dropped once everything before it has been written.
    Flush(mpsc::Sender<()>),
    Stop,
    /// Dropped once every socket is closed.
    Sever(mpsc::Sender<()>),
}

/// What the service thread shares with the rest of the rank.
pub(super) struct Shared {
    pub(super) rank: usize,
    pub(super) members: Vec<Member>,
    pub(super) job: [u8; 16],
    pub(super) key: Key,
    pub(super) is_encrypted: bool,
    /// If there is one, it carries the links that share no memory.
    pub(super) fabric: Option<Fabric>,
    pub(super) users: Users,
    pub(super) user_check: UserCheck,
    pub(super) birth: Birth,
    pub(super) commands: mpsc::Sender<Command>,
    pub(super) waker: mio::Waker,
    pub(super) inboxes: Mutex<HashMap<u64, Arc<Inbox>>>,
    /// Why the last attempt to reach a rank failed, until one succeeds.
    pub(super) obstacles: Mutex<HashMap<usize, String>>,
    pub(super) linked_by_tcp: Mutex<HashSet<usize>>,
    /// Since when a link that is wanted has had no file descriptor.
    pub(super) short_since: Mutex<Option<Instant>>,
}

impl Shared {
    pub(super) fn command(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            let _only_fails_when_already_awake = self.waker.wake();
        }
    }

    /// Without a token the key may be no secret from this host's other users.
    pub(super) fn check_user(&self, exchange: &Exchange) -> io::Result<()> {
        let socket = exchange.socket.as_fd();
        if !exchange.is_local {
            // Not `PermissionDenied`, which a dialler takes for a firewall.
            return self.user_check.check(socket).map_err(io::Error::other);
        }
        let is_let_in = self.users == Users::All || os::peer_is_same_user(socket);
        if is_let_in { Ok(()) } else { Err(io::Error::other("it belongs to another user")) }
    }

    pub(super) fn inbox(&self, purpose: Purpose) -> Option<Arc<Inbox>> {
        lock(&self.inboxes).get(&purpose.channel()?).cloned()
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared").field("rank", &self.rank).finish_non_exhaustive()
    }
}
