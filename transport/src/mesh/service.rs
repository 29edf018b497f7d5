//! The service thread's loop, and what becomes of a connection once it is proven.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};

use super::acceptor::Acceptor;
use super::control::{Control, Observer};
use super::departure::Departure;
use super::dialler::{Dialler, Outcome};
use super::handshake::{Exchange, Hello, Purpose, Verdict};
use super::link::{self, Path};
use super::overlay::{Event, Overlay, neighbours};
use super::shared::Command;
use super::tokens::{LISTENERS, Tokens};
use super::tripwire::{SILENCE_LIMIT, Tripwires};
use crate::shm::{Ring, Segment};
use crate::sys::os;

/// How long a goodbye waits for peers to close their ends, which proves that they heard it.
const GOODBYE_LIMIT: Duration = Duration::from_secs(1);
/// How long to wait for a neighbour to dial before dialling it, to learn whether it is there.
const NEIGHBOUR_PATIENCE: Duration = Duration::from_millis(250);

pub(super) struct Service {
    control: Control,
    poll: Poll,
    tokens: Tokens,
    acceptor: Acceptor,
    dialler: Dialler,
    overlay: Overlay,
    tripwires: Tripwires,
    observer: Arc<dyn Observer>,
}

impl Service {
    pub(super) fn new(
        control: Control,
        poll: Poll,
        acceptor: Acceptor,
        dialler: Dialler,
        observer: Arc<dyn Observer>,
    ) -> Self {
        let (rank, members) = (control.rank(), control.members());
        let overlay = Overlay::new(rank, members.iter().map(|member| member.host).collect());
        let distant = neighbours(rank, members.len()).filter(|&peer| !dialler.is_local(peer));
        let tripwires = Tripwires::new(distant.collect());
        let tokens = Tokens::new();
        Self { control, poll, tokens, acceptor, dialler, overlay, tripwires, observer }
    }

    /// Serves until told to stop. `connecting` is dropped once no neighbour is missing.
    pub(super) fn run(mut self, commands: &mpsc::Receiver<Command>, connecting: mpsc::Sender<()>) {
        let mut events = Events::with_capacity(256);
        let mut connecting = Some(connecting);
        let mut dial_missing = Some(Instant::now() + NEIGHBOUR_PATIENCE);
        loop {
            let mut flushes = Vec::new();
            for command in commands.try_iter() {
                match command {
                    Command::Dial(peer, _) if self.overlay.has_departed(peer) => {}
                    Command::Dial(peer, purpose) => self.dialler.dial((peer, purpose)),
                    Command::Send(peer, bytes) => self.overlay.send(peer, &bytes),
                    Command::Relay(peer, bytes) => self.overlay.relay(peer, &bytes),
                    Command::Broadcast(bytes) => self.overlay.broadcast(&bytes),
                    Command::Flush(done) => flushes.push(done),
                    Command::Stop => return self.say_goodbye(&mut events),
                    Command::Sever(_done) => return self.sever(),
                }
            }
            if dial_missing.take_if(|due| *due <= Instant::now()).is_some() {
                self.overlay.to_dial = self.overlay.missing().collect();
                self.overlay.to_watch.extend(&self.tripwires.missing);
            }
            let due = self.settle().into_iter().chain(dial_missing).min();
            drop(flushes);
            self.tally_shortage();
            connecting.take_if(|_| {
                self.overlay.missing().next().is_none() && self.tripwires.missing.is_empty()
            });

            let limit = due.map(|due| due.saturating_duration_since(Instant::now()));
            let _only_interrupted = self.poll.poll(&mut events, limit);
            events.iter().for_each(|event| self.handle(event.token()));
        }
    }

    fn tally_shortage(&mut self) {
        let is_short =
            self.dialler.is_short_of_descriptors() || self.acceptor.is_short_of_descriptors();
        // Strangers' connections must not be what ends a job.
        let counts = is_short && !self.acceptor.has_unproven();
        let mut since = crate::lock(&self.control.0.short_since);
        *since = counts.then(|| since.unwrap_or_else(Instant::now));
    }

    fn handle(&mut self, token: Token) {
        if token == LISTENERS {
            return self.acceptor.accept(self.poll.registry(), &mut self.tokens);
        }
        self.overlay.receive(token);
        if let Some((peer, ending)) = self.tripwires.inspect(token) {
            self.overlay.note_tripwire_end(peer, ending);
        }
        self.dialler.advance(token, &self.control.0);
        self.take_outcomes();
        if let Some((hello, exchange)) = self.acceptor.advance(token, &self.control.0)
            && let Err(error) = self.judge(hello, exchange)
        {
            log::debug!("lost a new connection from rank {}: {error}", hello.from);
        }
    }

    /// Does all that needs no waiting, and returns when there will be more.
    fn settle(&mut self) -> Option<Instant> {
        loop {
            for peer in std::mem::take(&mut self.overlay.to_dial) {
                if !self.overlay.has_departed(peer) {
                    self.dialler.dial((peer, Purpose::Control));
                }
            }
            for peer in std::mem::take(&mut self.overlay.to_watch) {
                let is_watched = self.dialler.is_local(peer) || self.tripwires.reaches(peer);
                if !is_watched && !self.overlay.has_departed(peer) {
                    self.dialler.dial((peer, Purpose::Tripwire));
                }
            }
            let registry = self.poll.registry();
            let dials = self.dialler.tick(&self.control.0, registry, &mut self.tokens);
            let accepts = self.acceptor.tick(registry, &mut self.tokens);
            let has_outcomes = !self.dialler.outcomes.is_empty();
            self.take_outcomes();
            let suspicions = self.overlay.tick();
            self.overlay.flush(false);
            for event in std::mem::take(&mut self.overlay.events) {
                match event {
                    Event::Message(origin, bytes) => {
                        self.observer.message(&self.control, origin, &bytes)
                    }
                    Event::Departure(rank, how) => {
                        // A silent host is still dialled, to learn when it is back.
                        if how != Departure::Silent {
                            self.dialler.forget(rank);
                        }
                        self.tripwires.missing.remove(&rank);
                        self.observer.departure(rank, how);
                    }
                    Event::Return(rank) => self.observer.comeback(rank),
                    Event::Tampering { from, to } => {
                        self.observer.tampering(&self.control, from, to)
                    }
                }
            }
            if !has_outcomes && self.overlay.to_dial.is_empty() && self.overlay.to_watch.is_empty()
            {
                return dials.into_iter().chain(accepts).chain(suspicions).min();
            }
        }
    }

    fn take_outcomes(&mut self) {
        for ((peer, purpose), outcome) in std::mem::take(&mut self.dialler.outcomes) {
            match (purpose, outcome) {
                (_, Outcome::Gone) => self.overlay.depart(peer, Departure::Died),
                (_, Outcome::Silent) => self.overlay.note_silence(peer),
                (_, Outcome::Tampered) => self.overlay.note_tampering(peer),
                // Whether the peer is there is for its other connections to show.
                (Purpose::Tripwire, Outcome::Refused) if !self.dialler.is_local(peer) => {
                    self.tripwires.missing.remove(&peer);
                    if !self.tripwires.reaches(peer) {
                        self.overlay.watch_without_tripwire(peer);
                    }
                }
                (Purpose::Tripwire, Outcome::Refused) => self.overlay.note_refusal(peer),
                // On this host, the peer's local socket tells a death from a firewall.
                (_, Outcome::Refused)
                    if self.dialler.is_local(peer) && !self.tripwires.reaches(peer) =>
                {
                    self.dialler.dial((peer, Purpose::Tripwire));
                }
                (_, Outcome::Refused) => self.overlay.note_refusal(peer),
                (Purpose::Segment { serial, len, .. }, outcome) => {
                    let file = if let Outcome::Taken(exchange, _) = outcome {
                        exchange.file
                    } else {
                        None
                    };
                    let segment = file.and_then(|file| Segment::adopt(file, len as usize).ok());
                    if let Some(inbox) = self.control.0.inbox(purpose) {
                        inbox.deliver_segment(serial, segment);
                    }
                }
                (_, Outcome::Taken(exchange, ring)) => {
                    if let Err(error) = self.establish(peer, purpose, *exchange, ring, true) {
                        log::warn!("lost a new connection to rank {peer}: {error}");
                    }
                    if purpose == Purpose::Tripwire && self.dialler.is_local(peer) {
                        self.overlay.note_refusal(peer);
                    }
                }
                (_, Outcome::NoSegment) => {}
            }
        }
    }

    /// Gives a proven incoming connection its verdict.
    fn judge(&mut self, hello: Hello, mut exchange: Exchange) -> io::Result<()> {
        let key @ (peer, purpose) = (hello.from as usize, hello.purpose);
        let trusted = exchange.is_local && os::peer_is_same_user(exchange.socket.as_fd());
        let mut ring = None;
        match (purpose, self.control.0.inbox(purpose)) {
            (Purpose::Control | Purpose::Tripwire, _) => {}
            (_, None) => return exchange.pronounce(Verdict::NotNow, None),
            (Purpose::Segment { serial, .. }, Some(inbox)) => {
                return match &inbox.contents().offered {
                    Some((offered, Some(segment))) if *offered == serial && trusted => {
                        exchange.pronounce(Verdict::Taken, Some(segment.file()))
                    }
                    Some((offered, _)) if *offered == serial => {
                        exchange.pronounce(Verdict::NoMemory, None)
                    }
                    _ => exchange.pronounce(Verdict::NotNow, None),
                };
            }
            (Purpose::Link(_), Some(inbox)) => {
                // When two dials cross, the lower rank's wins.
                let ours_wins = self.control.rank() < peer && self.dialler.has_proved(key);
                if ours_wins || inbox.contents().linked.contains_key(&peer) {
                    return exchange.pronounce(Verdict::NotNow, None);
                }
                if exchange.is_local {
                    let file = exchange.file.take().filter(|_| trusted);
                    let segment = file.and_then(|file| Segment::adopt(file, Ring::BYTES).ok());
                    ring = segment.and_then(|segment| Ring::attach(&segment, false).ok());
                    if ring.is_none() {
                        return exchange.pronounce(Verdict::NoMemory, None);
                    }
                } else if self.control.0.fabric.is_none() {
                    let (round_trip, ranks) =
                        (os::round_trip(exchange.socket.as_fd()), self.control.members().len());
                    exchange.connections = link::connections_for(round_trip, ranks);
                    self.acceptor.expect(ranks * usize::from(exchange.connections));
                }
            }
            (Purpose::Stripe { index, .. }, Some(inbox)) => {
                if exchange.is_local || !inbox.lacks(peer, index) {
                    return exchange.pronounce(Verdict::NotNow, None);
                }
            }
        }
        exchange.pronounce(Verdict::Taken, None)?;
        // Closing a dial of ours that the peer may have taken would look like a death, unless it is
        // a link's. And one of a local tripwire is a question that still needs its answer.
        let is_question = purpose == Purpose::Tripwire && exchange.is_local;
        if purpose.channel().is_some() || !(self.dialler.has_proved(key) || is_question) {
            self.dialler.cancel(key);
        }
        self.establish(peer, purpose, exchange, ring, false)
    }

    fn establish(
        &mut self,
        peer: usize,
        purpose: Purpose,
        Exchange { socket, is_local, session, connections, .. }: Exchange,
        ring: Option<Ring>,
        dialled: bool,
    ) -> io::Result<()> {
        socket.deregister(self.poll.registry())?;
        let session = session.filter(|_| self.control.0.is_encrypted);
        if purpose == Purpose::Control {
            let token = self.tokens.next();
            socket.register(self.poll.registry(), token)?;
            self.overlay.add(token, socket, session, peer, dialled);
        } else if purpose == Purpose::Tripwire {
            if !is_local {
                os::probe_host(socket.as_fd(), SILENCE_LIMIT)?;
                // The acceptor's verdict is still in flight. The dialler's probes are counted, not
                // timed, so it doesn't run out of them while all hosts are suspended.
                os::limit_retransmission(socket.as_fd(), (!dialled).then_some(SILENCE_LIMIT))?;
            }
            let token = self.tokens.next();
            socket.register_for_reading(self.poll.registry(), token)?;
            self.tripwires.add(token, socket, peer);
            self.overlay.note_tripwire(peer);
        } else if let Some(inbox) = self.control.0.inbox(purpose) {
            let socket = Arc::new(socket);
            let path = match ring {
                Some(ring) => Path::Host(socket.clone(), ring),
                None => {
                    crate::lock(&self.control.0.linked_by_tcp).insert(peer);
                    match &self.control.0.fabric {
                        Some(it) => {
                            Path::Fabric(it.link(peer, socket.clone(), inbox.waker.clone()))
                        }
                        None => Path::Network(socket.clone(), session),
                    }
                }
            };
            if let Purpose::Link(channel) = purpose {
                inbox.begin_link(peer, connections);
                for index in (1..connections.into()).filter(|_| dialled) {
                    self.dialler.dial((peer, Purpose::Stripe { channel, index }));
                }
            }
            let index = if let Purpose::Stripe { index, .. } = purpose { index } else { 0 };
            inbox.deliver(peer, index, link::choose(path), &socket);
        }
        Ok(())
    }

    /// Dropping the service closes its own sockets. Those of links belong to their channels.
    fn sever(self) {
        crate::lock(&self.control.0.inboxes).values().for_each(|inbox| inbox.shut_down_links());
    }

    fn say_goodbye(mut self, events: &mut Events) {
        self.overlay.say_goodbye();
        let deadline = Instant::now() + GOODBYE_LIMIT;
        while self.overlay.has_connections() && Instant::now() < deadline {
            self.overlay.flush(true);
            let limit = deadline.saturating_duration_since(Instant::now());
            let _only_interrupted = self.poll.poll(events, Some(limit));
            events.iter().for_each(|event| self.overlay.receive(event.token()));
        }
    }
}
