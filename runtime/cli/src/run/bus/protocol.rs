//! What a launcher and the hub say to each other over a link.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::run::event::Message;
use crate::run::roster::Member;

/// A node that is silent for this long, or for the job's timeout if less, is lost.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// An elastic job waits this long for a node, but takes it back at any time.
pub const ABSENCE: Duration = Duration::from_secs(5);
/// How long the end may take, for nodes that have yet to hear the last messages.
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// From a launcher to the hub.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// The first on every link.
    Hello(Hello),
    Post(Message),
    /// Whether the connection of an [`Answer::Challenge`] is one of this launcher's user.
    Vouch {
        ticket: u64,
        is_ours: bool,
    },
    Leave,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub member: Member,
    /// The variables that name the job.
    pub marks: BTreeMap<String, String>,
    /// How much of the log the launcher has.
    pub heard: usize,
    /// This link as the launcher sees it.
    pub ends: Ends,
    /// The addresses from which its ranks may come to the store.
    pub sources: Vec<IpAddr>,
}

/// From the hub to a launcher.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The hub has so many of this launcher's messages.
    Welcome {
        posted: usize,
    },
    /// The reason follows the word "it", for the hub.
    Refused(String),
    Heard(Message),
    /// A connection from the launcher's address wants the store.
    Challenge {
        ticket: u64,
        ends: Ends,
    },
    Goodbye,
}

/// The two ends of a connection to node 0's port.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ends {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

impl Ends {
    pub fn of_dialled(stream: &TcpStream) -> io::Result<Self> {
        let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
        Ok(Self { client: plain(stream.local_addr()?), server: plain(stream.peer_addr()?) })
    }

    pub fn of_accepted(stream: &TcpStream) -> io::Result<Self> {
        Self::of_dialled(stream).map(|ends| Self { client: ends.server, server: ends.client })
    }
}
