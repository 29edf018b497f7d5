//! The control channel: a sparse overlay that floods broadcasts and notices when a rank goes.
//!
//! A rank forwards a broadcast before it acts on it. So whoever hears that a rank went has already
//! heard everything that rank knew, and survivors who exit on an error are not blamed for it.
//!
//! It is a ring with chords, with about log₂ N connections a rank. A star would need rank 0 to
//! live, and a full mesh too many descriptors.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::time::Instant;

use mio::Token;

use super::connection::Connection;
use super::departure::Departure;
use super::frame::{Frame, HEADER, Kind, MAX_CONTROL_BYTES};
use super::presence::Presence;
use super::socket::{Ending, Socket};
use super::tripwire::SILENCE_LIMIT;
use crate::cipher::{self, Session};
use crate::sys::os;

const MAX_BACKLOG_BYTES: usize = 16 << 20;
/// How much of what was last flooded is kept for connections that close a gap.
const RECENT_BYTES: usize = 64 << 10;

/// Which of an origin's last 128 broadcasts have been seen.
#[derive(Clone, Copy, Debug, Default)]
struct Seen {
    newest: u64,
    recent: u128,
}

impl Seen {
    fn insert(&mut self, serial: u64) -> bool {
        if serial > self.newest {
            let shift = (serial - self.newest).min(128) as u32;
            (self.newest, self.recent) = (serial, self.recent.checked_shl(shift).unwrap_or(0));
        }
        let bit = 1u128.checked_shl((self.newest - serial).min(128) as u32).unwrap_or(0);
        let fresh = bit & !self.recent != 0;
        self.recent |= bit;
        fresh
    }
}

#[derive(Debug)]
pub(super) enum Event {
    Message(usize, Vec<u8>),
    Departure(usize, Departure),
    Return(usize),
    Tampering { from: usize, to: usize },
}

#[derive(Debug)]
pub(super) struct Overlay {
    rank: usize,
    serial: u64,
    seen: Vec<Seen>,
    departed: Vec<Option<Departure>>,
    presence: Presence,
    /// Peers whose connection ended without telling why.
    broken: HashSet<usize>,
    /// Peers that have closed a tripwire. They are dead, but may have last words under way.
    closed: HashSet<usize>,
    connections: HashMap<Token, Connection>,
    /// Frames for peers whose connection is still being made.
    backlog: HashMap<usize, Vec<u8>>,
    recent: VecDeque<Vec<u8>>,
    recent_bytes: usize,
    /// Peers that the service thread should start dialling.
    pub(super) to_dial: Vec<usize>,
    /// Peers that have become neighbours, and so need a tripwire.
    pub(super) to_watch: Vec<usize>,
    pub(super) events: Vec<Event>,
}

/// How far each rank reaches along the ring. Chords make paths short and many.
fn steps(size: usize) -> impl Iterator<Item = usize> {
    let steps = std::iter::successors(Some(4usize), |step| step.checked_mul(4));
    [1, 2].into_iter().chain(steps).take_while(move |&step| step < size)
}

/// The ranks that `rank` dials.
fn chords(rank: usize, size: usize) -> HashSet<usize> {
    steps(size).map(|step| (rank + step) % size).collect()
}

/// The ranks that `rank` dials or is dialled by.
pub(super) fn neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    steps(size).flat_map(move |step| [(rank + step) % size, (rank + size - step) % size])
}

impl Overlay {
    /// `hosts` has the host of each rank.
    pub(super) fn new(rank: usize, hosts: Vec<usize>) -> Self {
        let size = hosts.len();
        let mut overlay = Self {
            rank,
            serial: 0,
            seen: vec![Seen::default(); size],
            departed: vec![None; size],
            presence: Presence::new(rank, hosts),
            broken: HashSet::new(),
            closed: HashSet::new(),
            connections: HashMap::new(),
            backlog: HashMap::new(),
            recent: VecDeque::new(),
            recent_bytes: 0,
            to_dial: Vec::new(),
            to_watch: Vec::new(),
            events: Vec::new(),
        };
        for peer in chords(rank, size) {
            // Where two ranks would dial each other, the higher only waits.
            if rank < peer || !chords(peer, size).contains(&rank) {
                overlay.to_dial.push(peer);
                overlay.to_watch.push(peer);
            }
            overlay.backlog.insert(peer, Vec::new());
        }
        overlay
    }

    /// The neighbours that are neither connected, silent nor gone.
    pub(super) fn missing(&self) -> impl Iterator<Item = usize> {
        self.backlog.keys().copied().filter(|&peer| !self.presence.is_silent(peer))
    }

    pub(super) fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    pub(super) fn has_departed(&self, rank: usize) -> bool {
        self.departed[rank].is_some()
    }

    pub(super) fn add(
        &mut self,
        token: Token,
        socket: Socket,
        session: Option<Session>,
        peer: usize,
        dialled: bool,
    ) {
        let ready = Frame::bare(Kind::Ready, self.rank, 0);
        let mut outgoing = if dialled { ready.encode() } else { Vec::new() };
        for (host, incarnation) in self.presence.incarnations() {
            outgoing.extend(Frame::bare(Kind::Presence, host, incarnation).encode());
        }
        if self.departed.iter().any(Option::is_some)
            || self.presence.incarnations().next().is_some()
        {
            // Departures may have cut the overlay in two for a while. What is repeated is ignored.
            outgoing.extend(self.recent.iter().flatten());
        }
        outgoing.extend(self.backlog.remove(&peer).unwrap_or_default());
        for (rank, how) in self.departed.iter().enumerate() {
            outgoing.extend(
                how.iter()
                    .filter_map(|how| Frame::of_departure(rank, how))
                    .flat_map(|it| it.encode()),
            );
        }
        let connection = Connection {
            socket,
            session,
            peer,
            incoming: Vec::new(),
            outgoing,
            ready: dialled,
            is_retired: false,
            write_error: None,
        };
        self.broken.remove(&peer);
        self.connections.insert(token, connection);
        self.receive(token);
    }

    /// The queue of frames for `peer`, which is dialled if it has no connection.
    fn queue(&mut self, peer: usize) -> &mut Vec<u8> {
        match in_use(&mut self.connections).find(|connection| connection.peer == peer) {
            Some(connection) => &mut connection.outgoing,
            None => {
                self.to_dial.push(peer);
                self.backlog.entry(peer).or_default()
            }
        }
    }

    pub(super) fn send(&mut self, peer: usize, payload: &[u8]) {
        if peer != self.rank && self.departed.get(peer) == Some(&None) {
            let frame = Frame { kind: Kind::Direct, rank: self.rank, serial: 0, payload }.encode();
            append(self.queue(peer), &frame);
        }
    }

    pub(super) fn relay(&mut self, peer: usize, payload: &[u8]) {
        self.pass_on(&Frame { kind: Kind::Relayed, rank: self.rank, serial: peer as u64, payload });
    }

    /// Gives a frame to the peer that is nearest to its goal. Each hop gets nearer, or is the last.
    fn pass_on(&mut self, frame: &Frame<'_>) {
        let (size, goal) =
            (self.departed.len(), usize::try_from(frame.serial).unwrap_or(usize::MAX));
        if self.departed.get(goal) != Some(&None) {
            return;
        }
        let distance = |rank: usize| rank.abs_diff(goal).min(size - rank.abs_diff(goal));
        let peers = self.connections.values().filter(|it| !it.is_retired).map(|it| it.peer);
        let is_there = |&peer: &usize| !self.has_departed(peer) && !self.presence.is_silent(peer);
        let nearest = peers.filter(is_there).min_by_key(|&peer| distance(peer));
        let next = nearest.filter(|&peer| distance(peer) < distance(self.rank)).unwrap_or(goal);
        if next != self.rank {
            append(self.queue(next), &frame.encode());
        }
    }

    pub(super) fn broadcast(&mut self, payload: &[u8]) {
        self.serial += 1;
        self.flood(&Frame { kind: Kind::Broadcast, rank: self.rank, serial: self.serial, payload });
    }

    /// Tells every rank that bytes from `peer` were altered on their way to this one.
    pub(super) fn note_tampering(&mut self, peer: usize) {
        self.serial += 1;
        let (rank, serial, payload) = (self.rank, self.serial, &(peer as u32).to_le_bytes());
        self.flood(&Frame { kind: Kind::Tampered, rank, serial, payload });
        self.events.push(Event::Tampering { from: peer, to: rank });
    }

    /// Gives up a connection that was tampered with. Closing it would pass for a death, so the
    /// peer is told first, in the direction that still works.
    fn retire(&mut self, token: Token, connection: Connection) {
        let peer = connection.peer;
        self.connections.insert(token, connection);
        self.note_tampering(peer);
        self.connections.entry(token).and_modify(|connection| {
            connection.outgoing.extend(Frame::bare(Kind::Retire, self.rank, 0).encode());
            connection.retire();
        });
        self.reconnect(peer);
        self.receive(token);
    }

    fn reconnect(&mut self, peer: usize) {
        if !self.has_departed(peer) {
            self.queue(peer);
        }
    }

    pub(super) fn say_goodbye(&mut self) {
        self.flood(&Frame::bare(Kind::Goodbye, self.rank, 0));
    }

    fn flood(&mut self, frame: &Frame<'_>) {
        let bytes = frame.encode();
        let connected = in_use(&mut self.connections).map(|connection| &mut connection.outgoing);
        connected.chain(self.backlog.values_mut()).for_each(|queue| append(queue, &bytes));
        self.recent_bytes += bytes.len();
        self.recent.push_back(bytes);
        while self.recent_bytes > RECENT_BYTES {
            self.recent_bytes -= self.recent.pop_front().map_or(0, |oldest| oldest.len());
        }
    }

    /// Notes that `rank` refuses connections, which by itself may be a firewall's doing.
    pub(super) fn note_refusal(&mut self, rank: usize) {
        let is_dead = self.closed.contains(&rank);
        self.depart(rank, if is_dead { Departure::Died } else { Departure::Refused });
    }

    pub(super) fn note_tripwire(&mut self, peer: usize) {
        self.presence.gain_tripwire(peer);
        self.spread_presence();
    }

    pub(super) fn note_tripwire_end(&mut self, peer: usize, ending: Ending) {
        self.presence.lose_tripwire(peer);
        match ending {
            Ending::Closed => {
                self.closed.insert(peer);
                if self.broken.contains(&peer) || self.has_departed(peer) {
                    self.depart(peer, Departure::Died);
                }
            }
            Ending::Silent => self.note_silence(peer),
            Ending::Reset => {}
        }
        if ending != Ending::Silent && !self.has_departed(peer) {
            let ready = Frame::bare(Kind::Ready, self.rank, 0).encode();
            let queue = self.queue(peer);
            if ending == Ending::Reset {
                // An idle connection learns that its host has restarted only when it sends.
                append(queue, &ready);
            }
        }
        if ending != Ending::Closed {
            self.to_watch.push(peer);
        }
    }

    /// Has the connections to `peer` end if its host falls silent, which would take them 15 minutes.
    /// Those to a host that is suspected already must last, to hear when it is back.
    pub(super) fn watch_without_tripwire(&self, peer: usize) {
        let is_watched = |it: &&Connection| it.peer == peer && !self.presence.is_suspected(peer);
        for Connection { socket, .. } in self.connections.values().filter(is_watched) {
            let watched = os::probe_host(socket.as_fd(), SILENCE_LIMIT)
                .and_then(|()| os::limit_retransmission(socket.as_fd(), Some(SILENCE_LIMIT)));
            if let Err(error) = watched {
                log::warn!("cannot watch the connection to rank {peer}: {error}");
            }
        }
    }

    /// Notes that the host of `peer` has not answered this rank for the whole limit.
    pub(super) fn note_silence(&mut self, peer: usize) {
        self.presence.suspect(peer, Instant::now());
        self.spread_presence();
    }

    /// Gives up the hosts that nobody has vouched for, and returns when to be called again.
    pub(super) fn tick(&mut self) -> Option<Instant> {
        let due = self.presence.tick(Instant::now());
        self.spread_presence();
        due
    }

    fn spread_presence(&mut self) {
        for (host, incarnation) in std::mem::take(&mut self.presence.news) {
            self.flood(&Frame::bare(Kind::Presence, host, incarnation));
        }
        for (rank, is_silent) in std::mem::take(&mut self.presence.changes) {
            if self.has_departed(rank) {
                continue;
            }
            self.events.push(match is_silent {
                true => Event::Departure(rank, Departure::Silent),
                false => Event::Return(rank),
            });
            self.close_ring();
        }
    }

    pub(super) fn depart(&mut self, rank: usize, how: Departure) {
        // A refusal is a guess, which real news replaces.
        let known = self.departed[rank].as_ref();
        if rank == self.rank
            || known.is_some_and(|known| *known != Departure::Refused || *known == how)
        {
            return;
        }
        self.backlog.remove(&rank);
        if let Some(frame) = Frame::of_departure(rank, &how) {
            self.flood(&frame);
        }
        self.departed[rank] = Some(how.clone());
        self.events.push(Event::Departure(rank, how));
        self.close_ring();
    }

    /// Keeps those who remain connected, however many go.
    fn close_ring(&mut self) {
        let size = self.departed.len();
        let mut after = (1..size).map(|step| (self.rank + step) % size);
        let is_there = |&peer: &usize| !self.has_departed(peer) && !self.presence.is_silent(peer);
        if let Some(successor) = after.find(is_there) {
            self.queue(successor);
            self.to_watch.push(successor);
        }
    }

    /// Reads a connection, if it is one of ours.
    pub(super) fn receive(&mut self, token: Token) {
        let Some(mut connection) = self.connections.remove(&token) else { return };
        let error = loop {
            match connection.read() {
                Ok(false) => return drop(self.connections.insert(token, connection)),
                Ok(true) => {}
                Err(error) if cipher::Error::of(&error).is_some() => {
                    return self.retire(token, connection);
                }
                Err(error) => break error.kind(),
            }
            if self.digest(&mut connection).is_err() {
                log::warn!("rank {} sent a malformed control frame", connection.peer);
                break ErrorKind::InvalidData;
            }
        };
        // A process that dies with unread data resets its connections. But so does a firewall, or
        // a router that has forgotten them, so then only the tripwire can tell.
        let is_closed = Ending::of(connection.write_error.unwrap_or(error)) == Ending::Closed;
        if is_closed && connection.ready || self.closed.contains(&connection.peer) {
            self.depart(connection.peer, Departure::Died);
        }
        if !in_use(&mut self.connections).any(|other| other.peer == connection.peer) {
            self.broken.insert(connection.peer);
        }
        self.reconnect(connection.peer);
    }

    fn digest(&mut self, connection: &mut Connection) -> Result<(), ()> {
        let (mut used, mut incoming) = (0, std::mem::take(&mut connection.incoming));
        while let Some(frame) = Frame::decode(&incoming[used..], self.seen.len())? {
            used += HEADER + frame.payload.len();
            match frame.kind {
                Kind::Ready => connection.ready = true,
                Kind::Direct => {
                    self.events.push(Event::Message(connection.peer, frame.payload.to_vec()))
                }
                Kind::Relayed if frame.serial == self.rank as u64 => {
                    self.events.push(Event::Message(frame.rank, frame.payload.to_vec()))
                }
                Kind::Relayed => self.pass_on(&frame),
                Kind::Broadcast => {
                    if frame.rank != self.rank && self.seen[frame.rank].insert(frame.serial) {
                        self.flood(&frame);
                        self.events.push(Event::Message(frame.rank, frame.payload.to_vec()));
                    }
                }
                Kind::Tampered => {
                    let from = u32::from_le_bytes(frame.payload.try_into().map_err(drop)?) as usize;
                    if from >= self.seen.len() {
                        return Err(());
                    }
                    if frame.rank != self.rank && self.seen[frame.rank].insert(frame.serial) {
                        self.flood(&frame);
                        self.events.push(Event::Tampering { from, to: frame.rank });
                    }
                }
                Kind::Retire => {
                    connection.retire();
                    self.reconnect(connection.peer);
                }
                Kind::Goodbye => self.depart(frame.rank, Departure::Goodbye),
                Kind::Died => self.depart(frame.rank, Departure::Died),
                Kind::Presence => {
                    self.presence.hear(frame.rank, frame.serial, Instant::now());
                    // A flood skips the connection that is being read, yet its sender needs the answer.
                    for &(host, incarnation) in &self.presence.news {
                        let answer = Frame::bare(Kind::Presence, host, incarnation).encode();
                        append(&mut connection.outgoing, &answer);
                    }
                    self.spread_presence();
                }
            }
        }
        incoming.drain(..used);
        connection.incoming = incoming;
        Ok(())
    }

    /// Writes what the sockets take. With `last`, ends each stream once it is written.
    pub(super) fn flush(&mut self, last: bool) {
        self.connections.values_mut().for_each(|connection| connection.flush(last));
    }
}

fn in_use(connections: &mut HashMap<Token, Connection>) -> impl Iterator<Item = &mut Connection> {
    connections.values_mut().filter(|connection| !connection.is_retired)
}

fn append(queue: &mut Vec<u8>, frame: &[u8]) {
    if frame.len() <= HEADER + MAX_CONTROL_BYTES && queue.len() < MAX_BACKLOG_BYTES {
        queue.extend(frame);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_broadcast_is_fresh_once_in_any_order() {
        let mut seen = Seen::default();
        let fresh = [3, 1, 3, 2, 1, 500, 499, 500, 3].map(|serial| seen.insert(serial));
        assert_eq!(fresh, [true, true, false, true, false, true, true, false, false]);
    }

    /// Rank 0 of 2, after rank 1 has closed or reset their connection.
    fn after_hang_up(reset: bool) -> Overlay {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let theirs = listener.accept().unwrap().0;
        let linger = reset.then_some(std::time::Duration::ZERO);
        rustix::net::sockopt::set_socket_linger(&theirs, linger).unwrap();
        drop(theirs);
        let mut overlay = Overlay::new(0, vec![0, 1]);
        overlay.to_dial.clear();
        overlay.note_tripwire(1);
        // The socket blocks, so this reads until the end.
        overlay.add(Token(9), Socket::new(ours.into()), None, 1, true);
        overlay
    }

    #[test]
    fn a_close_proves_a_death_but_resets_and_refusals_do_not() {
        assert_eq!(after_hang_up(false).departed[1], Some(Departure::Died));

        let mut overlay = after_hang_up(true);
        assert_eq!((&overlay.departed[1], &overlay.to_dial[..]), (&None, &[1][..]));
        overlay.note_tripwire_end(1, Ending::Reset);
        overlay.note_refusal(1);
        assert_eq!(overlay.departed[1], Some(Departure::Refused));
    }

    #[test]
    fn whoever_suspects_a_host_hears_the_answer() {
        use std::io::{Read, Write};
        let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        theirs.write_all(&Frame::bare(Kind::Presence, 1, 1).encode()).unwrap();
        let mut overlay = Overlay::new(0, vec![0, 1, 2]);
        overlay.note_tripwire(1);
        overlay.add(Token(9), Socket::new(ours.into()), None, 2, false);
        overlay.flush(true);
        let mut heard = Vec::new();
        theirs.read_to_end(&mut heard).unwrap();
        assert_eq!(heard, Frame::bare(Kind::Presence, 1, 2).encode());
    }

    #[test]
    fn a_closed_tripwire_proves_a_death_once_no_last_words_can_come() {
        let mut overlay = after_hang_up(true);
        overlay.note_tripwire_end(1, Ending::Closed);
        assert_eq!(overlay.departed[1], Some(Departure::Died));

        let mut overlay = Overlay::new(0, vec![0, 1]);
        overlay.note_tripwire(1);
        overlay.note_tripwire_end(1, Ending::Closed);
        assert_eq!(overlay.departed[1], None);
        overlay.note_refusal(1);
        assert_eq!(overlay.departed[1], Some(Departure::Died));
    }
}
