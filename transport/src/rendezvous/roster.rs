//! What a rendezvous gives.

use std::fmt;
use std::net::{SocketAddr, TcpListener};

use crate::net::Users;
use crate::store::StoreServer;

/// One rank of a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Member {
    /// The name of its host, for messages.
    pub host_name: String,
    /// Its host's number. Hosts count from 0 in the order of their first ranks. Two ranks share a
    /// host if they share a kernel and a network namespace.
    pub host: usize,
    /// Its process id.
    pub pid: u32,
    /// The id of the user that it runs as.
    pub user: u32,
    /// Where the rank that holds this value should dial it, best first.
    pub addresses: Vec<SocketAddr>,
    /// Its [`attachment`](super::Config::attachment).
    pub attachment: Vec<u8>,
    pub(super) beacon: u64,
}

/// A formed job, as one of its ranks sees it.
#[non_exhaustive]
pub struct Roster {
    /// This rank.
    pub rank: usize,
    /// All ranks, in order.
    pub members: Vec<Member>,
    /// The attempt's random name, which is the same on all ranks.
    pub job: [u8; 16],
    /// A key for proving membership of this attempt. Without a token or a launcher's secret,
    /// whoever can read the store can work it out.
    pub key: [u8; 32],
    /// Whether TCP connections between the ranks are to be encrypted. All ranks get the same answer.
    pub is_encrypted: bool,
    /// The users of this host with whom connections may be made.
    pub users: Users,
    /// The blocking listener on which the others will dial this rank.
    pub listener: TcpListener,
    /// The store's server, if this rank started it. Keep it until all ranks are connected, since
    /// the others may still be reading from it.
    pub hosted: Option<StoreServer>,
}

impl fmt::Debug for Roster {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Roster"))
            .field("rank", &self.rank)
            .field("members", &self.members)
            .field("job", &self.job)
            .field("listener", &self.listener)
            .field("hosted", &self.hosted)
            .finish_non_exhaustive()
    }
}
