//! Connections to neighbours that carry nothing, so that how one ends says what became of its peer.
//!
//! With nothing to send, the kernel probes at a steady pace, free of back-off and of the peer's
//! window, and the peer's kernel answers whatever its process does. With nothing unread, a process
//! that dies closes the connection instead of resetting it, which tells it from a firewall.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use mio::Token;

use super::socket::{Ending, Socket};

/// For how long a host must leave every probe unanswered.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(super) struct Tripwires {
    /// This rank closes none while it lives.
    laid: HashMap<Token, (Socket, usize)>,
    /// The first neighbours, until each has a tripwire or can get none.
    pub(super) missing: HashSet<usize>,
}

impl Tripwires {
    pub(super) fn new(missing: HashSet<usize>) -> Self {
        Self { laid: HashMap::new(), missing }
    }

    pub(super) fn reaches(&self, peer: usize) -> bool {
        self.laid.values().any(|(_, known)| *known == peer)
    }

    pub(super) fn add(&mut self, token: Token, socket: Socket, peer: usize) {
        self.missing.remove(&peer);
        self.laid.insert(token, (socket, peer));
    }

    /// The peer and the ending of a tripwire, if `token` is of one that has ended.
    pub(super) fn inspect(&mut self, token: Token) -> Option<(usize, Ending)> {
        let error = self.laid.get(&token)?.0.read(&mut [], &mut [0]).err()?;
        let (_, peer) = self.laid.remove(&token)?;
        Some((peer, Ending::of(error.kind())))
    }
}
