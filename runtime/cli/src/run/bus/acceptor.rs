//! Node 0's port, on which launchers and the store's clients arrive.
//!
//! The store's protocol is PyTorch's, in which a client can prove nothing. So the kernel is asked
//! whose a connection is: here, or on another node through that node's launcher.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind::{Unsupported, WouldBlock};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::Sender;
use rankwise_transport::net::{Peer, Users, identify_peer};
use rankwise_transport::store::StoreServer;
use rustix::event::{PollFd, PollFlags};

use super::link::{Break, Link, PREAMBLE, Side};
use super::protocol::{Call, Ends, Hello};
use crate::run::awake;
use crate::run::event::Event;

/// The most connections that have not said what they are, and that wait to be vouched for.
const MAX_UNIDENTIFIED: usize = 256;
const MAX_CHALLENGED: usize = 1 << 16;
/// How long either may stay.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPTS_A_TURN: usize = 64;

enum Unidentified {
    Silent(TcpStream),
    Proving(Box<Link>),
}

struct Challenged {
    stream: TcpStream,
    ends: Ends,
    since: Duration,
    /// How many launchers may yet vouch for it.
    asked: usize,
}

/// What the hub has to decide.
pub enum Arrival {
    /// A launcher that has the token.
    Launcher(Box<Link>, Hello),
    /// One that has not, or whose hello was altered, and what is wrong with it.
    Impostor(Ends, Break),
    /// A client of the store on another host, which waits for [`Acceptor::challenge`].
    Client(u64, Ends),
}

pub struct Acceptor {
    listener: TcpListener,
    /// False for a turn after descriptors have run out.
    can_accept: bool,
    store: StoreServer,
    token: String,
    /// Oldest first, each with the time at which it came.
    unidentified: VecDeque<(Duration, Unidentified)>,
    challenged: BTreeMap<u64, Challenged>,
    next_ticket: u64,
    /// Until the first refusal has been noted.
    events: Option<Sender<Event>>,
}

impl Acceptor {
    pub fn new(listener: TcpListener, token: &str, events: Sender<Event>) -> Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            store: StoreServer::behind(listener.local_addr()?, Users::Own)?,
            listener,
            can_accept: true,
            token: token.to_owned(),
            unidentified: VecDeque::new(),
            challenged: BTreeMap::new(),
            next_ticket: 0,
            events: Some(events),
        })
    }

    pub fn renew_store(&mut self) -> Result<()> {
        self.store = StoreServer::behind(self.listener.local_addr()?, Users::Own)?;
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let unidentified = self.unidentified.iter().map(|(_, connection)| match connection {
            Unidentified::Silent(stream) => PollFd::new(stream, PollFlags::IN),
            Unidentified::Proving(link) => link.interest(),
        });
        unidentified.chain(self.can_accept.then(|| PollFd::new(&self.listener, PollFlags::IN)))
    }

    /// Does what can be done without waiting.
    pub fn poll(&mut self) -> Vec<Arrival> {
        self.accept();
        let mut arrivals = Vec::new();
        for (since, connection) in std::mem::take(&mut self.unidentified) {
            let still = match connection {
                Unidentified::Silent(stream) => self.sort(stream, &mut arrivals),
                Unidentified::Proving(link) => examine(link, &mut arrivals),
            };
            let still = still.filter(|_| awake::since(since) < HANDSHAKE_TIMEOUT);
            self.unidentified.extend(still.map(|connection| (since, connection)));
        }
        self.unidentified.drain(..self.unidentified.len().saturating_sub(MAX_UNIDENTIFIED));
        while let Some((_, oldest)) = self.challenged.first_key_value()
            && (awake::since(oldest.since) > HANDSHAKE_TIMEOUT
                || self.challenged.len() > MAX_CHALLENGED)
        {
            self.challenged.pop_first();
        }
        arrivals
    }

    /// Says that so many launchers have been asked about a client. With none, it is refused.
    pub fn challenge(&mut self, ticket: u64, asked: usize) {
        self.challenged.entry(ticket).and_modify(|client| client.asked = asked);
        if asked == 0 {
            self.settle(ticket, false);
        }
    }

    /// Takes one launcher's word on a client.
    pub fn settle(&mut self, ticket: u64, is_ours: bool) {
        let Some(client) = self.challenged.remove(&ticket) else { return };
        match client.asked {
            _ if is_ours => self.store.adopt(client.stream),
            0 | 1 => self.refuse(client.ends),
            asked => {
                drop(self.challenged.insert(ticket, Challenged { asked: asked - 1, ..client }))
            }
        }
    }

    /// The clients for whom nobody has vouched yet.
    pub fn unsettled(&self) -> Vec<(u64, Ends)> {
        self.challenged.iter().map(|(&ticket, client)| (ticket, client.ends)).collect()
    }

    fn accept(&mut self) {
        self.can_accept = true;
        for _ in 0..ACCEPTS_A_TURN {
            match self.listener.accept() {
                Ok((stream, _)) if stream.set_nonblocking(true).is_ok() => {
                    self.unidentified.push_back((awake::now(), Unidentified::Silent(stream)));
                }
                Ok(_) => {}
                Err(error) if error.kind() == WouldBlock => return,
                Err(_) => return self.can_accept = self.unidentified.pop_front().is_some(),
            }
        }
    }

    /// Tells by its first byte what a connection is for.
    fn sort(&mut self, stream: TcpStream, arrivals: &mut Vec<Arrival>) -> Option<Unidentified> {
        let mut first = [0];
        match stream.peek(&mut first) {
            Err(error) if error.kind() == WouldBlock => return Some(Unidentified::Silent(stream)),
            Ok(0) | Err(_) => return None,
            Ok(_) if first[0] == PREAMBLE[0] => {
                return examine(
                    Box::new(Link::new(stream, Side::Hub, &self.token).ok()?),
                    arrivals,
                );
            }
            Ok(_) => {}
        }
        let ends = Ends::of_accepted(&stream).ok()?;
        let is_local = ends.client.ip().is_loopback() || ends.client.ip() == ends.server.ip();
        let peer = match identify_peer(stream.local_addr().ok()?, stream.peer_addr().ok()?) {
            // On a kernel that cannot tell users apart, a host has to count as one.
            Err(error) if error.kind() == Unsupported && is_local => Peer::SameUser,
            Err(error) if error.kind() == Unsupported => Peer::Elsewhere,
            peer => peer.ok()?,
        };
        match peer {
            Peer::SameUser => self.store.adopt(stream),
            Peer::OtherUser(_) => self.refuse(ends),
            Peer::Gone => {}
            Peer::Elsewhere => {
                self.next_ticket += 1;
                let client = Challenged { stream, ends, since: awake::now(), asked: 0 };
                self.challenged.insert(self.next_ticket, client);
                arrivals.push(Arrival::Client(self.next_ticket, ends));
            }
        }
        None
    }

    fn refuse(&mut self, Ends { client, .. }: Ends) {
        if let Some(events) = self.events.take() {
            let _ = events.send(Event::Note(format!(
                "refused the store to {client}, which is no process of this job's user on one of \
                 its nodes"
            )));
        }
    }
}

fn examine(mut link: Box<Link>, arrivals: &mut Vec<Arrival>) -> Option<Unidentified> {
    link.flush();
    match link.receive::<Call>().map(|calls| calls.into_iter().next()) {
        Ok(None) => return Some(Unidentified::Proving(link)),
        Ok(Some(Call::Hello(hello))) => arrivals.push(Arrival::Launcher(link, hello)),
        Err(fault @ (Break::OtherToken | Break::OtherVersion | Break::Tampered)) => {
            arrivals.push(Arrival::Impostor(Ends::of_accepted(link.stream()).ok()?, fault));
        }
        Ok(Some(_)) | Err(_) => {}
    }
    None
}
