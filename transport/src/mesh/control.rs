//! The control channel: a sparse overlay that floods broadcasts and notices when a rank goes.
//!
//! A rank forwards a broadcast before it acts on it. So whoever hears that a rank went has already
//! heard everything that rank knew, and survivors who exit on an error are not blamed for it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::ErrorKind;

use mio::Token;

use super::socket::Socket;
use super::{Departure, MAX_CONTROL_BYTES};

const MAX_BACKLOG_BYTES: usize = 16 << 20;
/// How much of what was last flooded is kept for connections that close a gap.
const RECENT_BYTES: usize = 64 << 10;
const HEADER: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// The dialler's first frame: from now on it will say goodbye before it closes.
    Ready,
    Direct,
    Broadcast,
    Goodbye,
    Died,
}

/// `rank` is the origin, except that for `Died` it is the rank that died.
#[derive(Debug, PartialEq)]
struct Frame<'a> {
    kind: Kind,
    rank: usize,
    serial: u64,
    payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// `None` for a guess, which is not passed on.
    fn of_departure(rank: usize, how: &Departure) -> Option<Self> {
        let kind = match how {
            Departure::Goodbye => Kind::Goodbye,
            Departure::Died => Kind::Died,
            Departure::Refused => return None,
        };
        Some(Self { kind, rank, serial: 0, payload: &[] })
    }

    fn encode(&self) -> Vec<u8> {
        let (len, rank) = (self.payload.len() as u32, self.rank as u32);
        let parts: [&[u8]; 5] = [
            &len.to_le_bytes(),
            &rank.to_le_bytes(),
            &self.serial.to_le_bytes(),
            &[self.kind as u8],
            self.payload,
        ];
        parts.concat()
    }

    /// The first frame of `bytes` if all of it has come, or `Err` if it is malformed.
    fn decode(mut bytes: &'a [u8], ranks: usize) -> Result<Option<Self>, ()> {
        use rankwise_wire::WireRead;
        let (Ok([len, rank]), Ok(serial), Ok(kind)) =
            (bytes.recv_value::<[u32; 2]>(), bytes.recv_value(), bytes.recv_value::<u8>())
        else {
            return Ok(None);
        };
        let kinds = [Kind::Ready, Kind::Direct, Kind::Broadcast, Kind::Goodbye, Kind::Died];
        let kind = *kinds.get(usize::from(kind)).ok_or(())?;
        if len as usize > MAX_CONTROL_BYTES || rank as usize >= ranks {
            return Err(());
        }
        Ok(bytes.get(..len as usize).map(|payload| Self {
            kind,
            rank: rank as usize,
            serial,
            payload,
        }))
    }
}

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
struct Connection {
    socket: Socket,
    peer: usize,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// Whether its closing, unannounced, means that the peer died.
    ready: bool,
    /// The kernel reports an error once, so after a write has taken it a read sees a plain close.
    write_error: Option<ErrorKind>,
}

#[derive(Debug)]
pub(super) enum Event {
    Message(usize, Vec<u8>),
    Departure(usize, Departure),
}

#[derive(Debug)]
pub(super) struct Overlay {
    rank: usize,
    serial: u64,
    seen: Vec<Seen>,
    departed: Vec<Option<Departure>>,
    /// Peers whose connection was reset, and which are dead if they refuse a new one.
    suspects: HashSet<usize>,
    connections: HashMap<Token, Connection>,
    /// Frames for peers whose connection is still being made.
    backlog: HashMap<usize, Vec<u8>>,
    recent: VecDeque<Vec<u8>>,
    recent_bytes: usize,
    /// Peers that the service thread should start dialling.
    pub(super) to_dial: Vec<usize>,
    pub(super) events: Vec<Event>,
}

/// The ranks that `rank` dials: a ring with chords, so that paths are short and many.
fn chords(rank: usize, size: usize) -> HashSet<usize> {
    let steps = std::iter::successors(Some(4usize), |step| step.checked_mul(4));
    let steps = [1, 2].into_iter().chain(steps).take_while(|&step| step < size);
    steps.map(|step| (rank + step) % size).collect()
}

impl Overlay {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let mut overlay = Self {
            rank,
            serial: 0,
            seen: vec![Seen::default(); size],
            departed: vec![None; size],
            suspects: HashSet::new(),
            connections: HashMap::new(),
            backlog: HashMap::new(),
            recent: VecDeque::new(),
            recent_bytes: 0,
            to_dial: Vec::new(),
            events: Vec::new(),
        };
        for peer in chords(rank, size) {
            // Where two ranks would dial each other, the higher only waits.
            if rank < peer || !chords(peer, size).contains(&rank) {
                overlay.to_dial.push(peer);
            }
            overlay.backlog.insert(peer, Vec::new());
        }
        overlay
    }

    /// The neighbours that are neither connected nor gone.
    pub(super) fn missing(&self) -> impl Iterator<Item = usize> {
        self.backlog.keys().copied()
    }

    pub(super) fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    pub(super) fn has_departed(&self, rank: usize) -> bool {
        self.departed[rank].is_some()
    }

    pub(super) fn add(&mut self, token: Token, socket: Socket, peer: usize, dialled: bool) {
        let ready = Frame { kind: Kind::Ready, rank: self.rank, serial: 0, payload: &[] };
        let mut outgoing = if dialled { ready.encode() } else { Vec::new() };
        if self.departed.iter().any(Option::is_some) {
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
            peer,
            incoming: Vec::new(),
            outgoing,
            ready: dialled,
            write_error: None,
        };
        self.suspects.remove(&peer);
        self.connections.insert(token, connection);
        self.receive(token);
    }

    /// The queue of frames for `peer`, which is dialled if it has no connection.
    fn queue(&mut self, peer: usize) -> &mut Vec<u8> {
        match self.connections.values_mut().find(|connection| connection.peer == peer) {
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

    pub(super) fn broadcast(&mut self, payload: &[u8]) {
        self.serial += 1;
        self.flood(&Frame { kind: Kind::Broadcast, rank: self.rank, serial: self.serial, payload });
    }

    pub(super) fn say_goodbye(&mut self) {
        self.flood(&Frame { kind: Kind::Goodbye, rank: self.rank, serial: 0, payload: &[] });
    }

    fn flood(&mut self, frame: &Frame<'_>) {
        let bytes = frame.encode();
        let connected = self.connections.values_mut().map(|connection| &mut connection.outgoing);
        connected.chain(self.backlog.values_mut()).for_each(|queue| append(queue, &bytes));
        self.recent_bytes += bytes.len();
        self.recent.push_back(bytes);
        while self.recent_bytes > RECENT_BYTES {
            self.recent_bytes -= self.recent.pop_front().map_or(0, |oldest| oldest.len());
        }
    }

    /// Notes that `rank` refuses connections. Only from another host can that be a firewall's doing.
    pub(super) fn note_refusal(&mut self, rank: usize, is_local: bool) {
        let is_proof = is_local || self.suspects.contains(&rank);
        self.depart(rank, if is_proof { Departure::Died } else { Departure::Refused });
    }

    fn depart(&mut self, rank: usize, how: Departure) {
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
        // Keeping the ring closed keeps those who remain connected, however many go.
        let size = self.departed.len();
        let mut after = (1..size).map(|step| (self.rank + step) % size);
        if let Some(successor) = after.find(|&peer| !self.has_departed(peer)) {
            self.queue(successor);
        }
    }

    /// Reads a connection, if it is one of ours.
    pub(super) fn receive(&mut self, token: Token) {
        let Some(mut connection) = self.connections.remove(&token) else { return };
        let mut chunk = [0; 16 << 10];
        let error = loop {
            match connection.socket.read(&mut [], &mut chunk) {
                Ok(0) => return drop(self.connections.insert(token, connection)),
                Ok(count) => connection.incoming.extend(&chunk[..count]),
                Err(error) => break error.kind(),
            }
            if self.digest(&mut connection).is_err() {
                log::warn!("rank {} sent a malformed control frame", connection.peer);
                break ErrorKind::InvalidData;
            }
        };
        match connection.write_error.unwrap_or(error) {
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe if connection.ready => {
                self.depart(connection.peer, Departure::Died);
            }
            // A process that dies with unread data resets its connections. But so does a live one
            // that gave the connection up during a partition, or a router that has forgotten it.
            ErrorKind::ConnectionReset if connection.ready => {
                self.suspects.insert(connection.peer);
            }
            // A time-out or an unreachable host says nothing about the process.
            _ => {}
        }
        if !self.has_departed(connection.peer) {
            self.queue(connection.peer);
        }
    }

    fn digest(&mut self, connection: &mut Connection) -> Result<(), ()> {
        let mut used = 0;
        while let Some(frame) = Frame::decode(&connection.incoming[used..], self.seen.len())? {
            used += HEADER + frame.payload.len();
            match frame.kind {
                Kind::Ready => connection.ready = true,
                Kind::Direct => {
                    self.events.push(Event::Message(connection.peer, frame.payload.to_vec()))
                }
                Kind::Broadcast => {
                    if frame.rank != self.rank && self.seen[frame.rank].insert(frame.serial) {
                        self.flood(&frame);
                        self.events.push(Event::Message(frame.rank, frame.payload.to_vec()));
                    }
                }
                Kind::Goodbye => self.depart(frame.rank, Departure::Goodbye),
                Kind::Died => self.depart(frame.rank, Departure::Died),
            }
        }
        connection.incoming.drain(..used);
        Ok(())
    }

    /// Writes what the sockets take. With `last`, ends each stream once it is written.
    pub(super) fn flush(&mut self, last: bool) {
        for Connection { socket, outgoing, write_error, .. } in self.connections.values_mut() {
            while !outgoing.is_empty() {
                match socket.write(&[], outgoing) {
                    Ok(0) => break,
                    Ok(count) => drop(outgoing.drain(..count)),
                    // Reading tells what happened, after whatever the peer said first.
                    Err(error) => {
                        write_error.get_or_insert(error.kind());
                        outgoing.clear();
                    }
                }
            }
            if last && outgoing.is_empty() {
                socket.end_writing();
            }
        }
    }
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
        let mut overlay = Overlay::new(0, 2);
        overlay.to_dial.clear();
        // The socket blocks, so this reads until the end.
        overlay.add(Token(9), Socket::new(ours.into()), 1, true);
        overlay
    }

    #[test]
    fn a_close_proves_a_death_but_a_reset_or_a_distant_refusal_alone_does_not() {
        assert_eq!(after_hang_up(false).departed[1], Some(Departure::Died));

        let mut overlay = after_hang_up(true);
        assert_eq!((&overlay.departed[1], &overlay.to_dial[..]), (&None, &[1][..]));
        overlay.note_refusal(1, false);
        assert_eq!(overlay.departed[1], Some(Departure::Died));

        let mut overlay = Overlay::new(0, 2);
        overlay.note_refusal(1, false);
        assert_eq!(overlay.departed[1], Some(Departure::Refused));
    }

    #[test]
    fn a_damaged_frame_is_refused_incomplete_or_itself() {
        let frame = Frame { kind: Kind::Broadcast, rank: 3, serial: 9, payload: b"hello" };
        assert_eq!(Frame::decode(&frame.encode(), 4), Ok(Some(Frame { ..frame })));
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let mut bytes = frame.encode();
            let index = random.usize(..bytes.len());
            bytes[index] = random.u8(..);
            bytes.truncate(random.usize(..2 * bytes.len()));
            if let Ok(Some(decoded)) = Frame::decode(&bytes, 4) {
                assert!(decoded.rank < 4 && bytes.starts_with(&decoded.encode()));
            }
        }
    }
}
