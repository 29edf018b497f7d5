//! Makes outgoing connections, trying each route to a peer in turn for as long as one is wanted.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use mio::{Registry, Token};

use super::handshake::{Exchange, Frame, Hello, Purpose, Verdict, frame, message};
use super::shared::Shared;
use super::socket::Socket;
use super::tokens::Tokens;
use super::tripwire::SILENCE_LIMIT;
use crate::cipher::{self, Initiator};
use crate::shm::{Ring, Segment};
use crate::sys::os;
use crate::{limits, lock};

/// How long an address may take to answer before the next is tried. Doubles with each round.
const FIRST_ANSWER_LIMIT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Refusals count only after this long, which lets a goodbye that is under way arrive first.
const REFUSAL_GRACE: Duration = Duration::from_millis(200);
/// The most that one attempt adds to a host's silence. It takes longer only if this process was stopped.
const LONGEST_UNANSWERED: Duration = Duration::from_secs(3);

type Key = (usize, Purpose);

/// How a dial ended.
#[derive(Debug)]
pub(super) enum Outcome {
    Taken(Box<Exchange>, Option<Ring>),
    /// The peer has no segment for this rank.
    NoSegment,
    Refused,
    /// The peer's local socket is no more, which no firewall can bring about.
    Gone,
    /// The peer's host has not answered a tripwire's dial for the whole limit. The dial goes on.
    Silent,
    /// The verdict was altered on its way. The dial goes on.
    Tampered,
}

#[derive(Debug)]
enum Stage {
    Connecting,
    Greeted,
    /// The peer may have taken the connection, so from here it is never given up.
    Proved(Option<Ring>),
}

#[derive(Debug)]
struct Attempt {
    token: Token,
    exchange: Exchange,
    purpose: Purpose,
    hello: Frame,
    /// Until the reply has come.
    initiator: Option<Initiator>,
    stage: Stage,
}

#[derive(Debug)]
struct Dial {
    attempt: Option<Attempt>,
    /// The local socket if `None`, else an index into the peer's addresses.
    route: Option<usize>,
    /// When to start the next attempt, or to give up this one.
    due: Option<Instant>,
    pauses: u32,
    rounds: u32,
    refusals: usize,
    refused_since: Option<Instant>,
    /// For how long attempts had gone unanswered when the last one failed, and when that was.
    unanswered: (Duration, Instant),
    is_short_of_descriptors: bool,
}

#[derive(Debug)]
pub(super) struct Dialler {
    local_names: Vec<Option<Vec<u8>>>,
    shares_memory: Vec<bool>,
    /// The address of each peer that last worked.
    proven_routes: Vec<usize>,
    dials: HashMap<Key, Dial>,
    keys: HashMap<Token, Key>,
    pub(super) outcomes: Vec<(Key, Outcome)>,
}

impl Dialler {
    pub(super) fn new(local_names: Vec<Option<Vec<u8>>>, shares_memory: Vec<bool>) -> Self {
        let proven_routes = vec![0; local_names.len()];
        let (dials, keys) = Default::default();
        Self { local_names, shares_memory, proven_routes, dials, keys, outcomes: Vec::new() }
    }

    /// Whether `peer` has a socket on this host.
    pub(super) fn is_local(&self, peer: usize) -> bool {
        self.local_names[peer].is_some()
    }

    /// Whether a channel waits for a descriptor.
    pub(super) fn is_short_of_descriptors(&self) -> bool {
        let mut dials = self.dials.iter();
        dials
            .any(|((_, purpose), dial)| dial.is_short_of_descriptors && purpose.channel().is_some())
    }

    pub(super) fn dial(&mut self, key @ (peer, purpose): Key) {
        let local = match purpose {
            Purpose::Control | Purpose::Stripe { .. } => false,
            Purpose::Tripwire => self.is_local(peer),
            Purpose::Link(_) | Purpose::Segment { .. } => self.shares_memory[peer],
        };
        if !local && matches!(purpose, Purpose::Segment { .. }) {
            return self.outcomes.push((key, Outcome::NoSegment));
        }
        self.dials.entry(key).or_insert(Dial {
            attempt: None,
            route: (!local).then_some(self.proven_routes[peer]),
            due: Some(Instant::now()),
            pauses: 0,
            rounds: 0,
            refusals: 0,
            refused_since: None,
            unanswered: (Duration::ZERO, Instant::now()),
            is_short_of_descriptors: false,
        });
    }

    /// Whether the peer may already have taken a connection of ours for this purpose.
    pub(super) fn has_proved(&self, key: Key) -> bool {
        self.dials.get(&key).is_some_and(Dial::has_proved)
    }

    pub(super) fn cancel(&mut self, key: Key) {
        if let Some(attempt) = self.dials.remove(&key).and_then(|dial| dial.attempt) {
            self.keys.remove(&attempt.token);
        }
    }

    /// Stops dialling a rank that has gone. A link that it took first still holds its last data.
    pub(super) fn forget(&mut self, rank: usize) {
        let stale =
            self.dials.iter().filter(|((peer, _), dial)| *peer == rank && !dial.has_proved());
        let keys: Vec<Key> = stale.map(|(key, _)| *key).collect();
        keys.into_iter().for_each(|key| self.cancel(key));
    }

    /// Starts and abandons the attempts that are due, and returns when to be called again.
    pub(super) fn tick(
        &mut self,
        shared: &Shared,
        registry: &Registry,
        tokens: &mut Tokens,
    ) -> Option<Instant> {
        let now = Instant::now();
        let due = self.dials.iter().filter(|(_, dial)| dial.due.is_some_and(|due| due <= now));
        let due: Vec<(Key, bool)> = due.map(|(key, dial)| (*key, dial.attempt.is_some())).collect();
        for (key, under_way) in due {
            if !is_wanted(key, shared) {
                self.cancel(key);
            } else if under_way {
                self.fail(key, &ErrorKind::TimedOut.into(), shared);
            } else if let Err(error) = self.start(key, shared, registry, tokens.next()) {
                self.fail(key, &error, shared);
            }
        }
        self.dials.values().filter_map(|dial| dial.due).min()
    }

    fn start(
        &mut self,
        key: Key,
        shared: &Shared,
        registry: &Registry,
        token: Token,
    ) -> io::Result<()> {
        let (peer, purpose) = key;
        let Some(dial) = self.dials.get_mut(&key) else { return Ok(()) };
        let socket = match (dial.route, &self.local_names[peer]) {
            (None, Some(name)) => Socket::new(os::connect_local(name)?),
            (route, _) => {
                let address = shared.members[peer].addresses.get(route.unwrap_or(0));
                Socket::connect(*address.ok_or(ErrorKind::AddrNotAvailable)?)?
            }
        };
        let is_local = dial.route.is_none();
        let is_tripwire = purpose == Purpose::Tripwire;
        if is_local && !is_tripwire && !os::peer_is_same_user(socket.as_fd()) {
            return Err(io::Error::other("the rank belongs to another user"));
        }
        if is_tripwire && !is_local {
            os::probe_host(socket.as_fd(), SILENCE_LIMIT)?;
            os::limit_retransmission(socket.as_fd(), Some(SILENCE_LIMIT))?;
        }
        socket.register(registry, token)?;
        let (from, to) = (shared.rank as u32, peer as u32);
        let context = Hello { job: shared.job, from, to, purpose }.encode();
        let (initiator, greeting) = Initiator::greet(&shared.key, &context)?;
        let (hello, initiator) = (frame(&[&context, &greeting]), Some(initiator));
        let (exchange, stage) = (Exchange::new(socket, is_local), Stage::Connecting);
        dial.attempt = Some(Attempt { token, exchange, purpose, hello, initiator, stage });
        // A tripwire's attempts are the probes of its host, so they stay frequent.
        let doublings = dial.rounds.min(if is_tripwire { 1 } else { 5 });
        dial.due = Some(Instant::now() + FIRST_ANSWER_LIMIT * (1 << doublings));
        dial.is_short_of_descriptors = false;
        self.keys.insert(token, key);
        Ok(())
    }

    /// Goes on with a connection, if it is one of ours.
    pub(super) fn advance(&mut self, token: Token, shared: &Shared) {
        let Some(&key) = self.keys.get(&token) else { return };
        let Some(dial) = self.dials.get_mut(&key) else { return };
        let Some(attempt) = &mut dial.attempt else { return };
        let step = attempt.advance(shared);
        if key.1 == Purpose::Tripwire && !matches!(attempt.stage, Stage::Connecting) {
            // From here the kernel keeps watch, for as long as a frozen peer takes to reply.
            let has_given_up = step.as_ref().is_err_and(is_silence);
            dial.unanswered.0 = if has_given_up { SILENCE_LIMIT } else { Duration::ZERO };
            dial.due = None;
        }
        match step {
            Ok(None) if dial.has_proved() => dial.due = None,
            Ok(None) => {}
            Ok(Some(Verdict::NotNow)) => {
                dial.refused_since = None;
                dial.pause(&mut self.keys);
            }
            Ok(Some(Verdict::NoMemory)) => {
                self.fail(key, &io::Error::other("the rank declined"), shared)
            }
            Ok(Some(Verdict::Taken)) => {
                if let Some(route) = dial.route {
                    self.proven_routes[key.0] = route;
                }
                lock(&shared.obstacles).remove(&key.0);
                if let Some(Attempt { exchange, stage: Stage::Proved(ring), .. }) =
                    dial.attempt.take()
                {
                    self.outcomes.push((key, Outcome::Taken(exchange.into(), ring)));
                }
                self.keys.remove(&token);
                self.dials.remove(&key);
            }
            Err(error) => {
                if cipher::Error::of(&error) == Some(cipher::Error::Tampered) {
                    // The peer may have taken it, and must not take its end for a death.
                    dial.attempt.iter().for_each(|it| it.exchange.socket.reset_on_drop());
                    self.outcomes.push((key, Outcome::Tampered));
                }
                self.fail(key, &error, shared)
            }
        }
    }

    /// Moves on to the next route, or tries this one again later.
    fn fail(&mut self, key @ (peer, purpose): Key, error: &io::Error, shared: &Shared) {
        use ErrorKind::*;
        let Some(dial) = self.dials.get_mut(&key) else { return };
        dial.pause(&mut self.keys);
        let Some(route) = dial.route else {
            // A busy peer is no reason to give up shared memory.
            if matches!(
                error.kind(),
                WouldBlock | TimedOut | UnexpectedEof | ConnectionReset | BrokenPipe
            ) {
                return;
            }
            if purpose == Purpose::Tripwire {
                let is_gone = error.kind() == ConnectionRefused;
                self.cancel(key);
                return self
                    .outcomes
                    .push((key, if is_gone { Outcome::Gone } else { Outcome::Refused }));
            }
            log::debug!("cannot share memory with rank {peer}: {error}");
            dial.route = Some(self.proven_routes[peer]);
            if matches!(purpose, Purpose::Segment { .. }) {
                self.cancel(key);
                self.outcomes.push((key, Outcome::NoSegment));
            }
            return;
        };
        dial.is_short_of_descriptors = limits::is_out_of_descriptors(error);
        if purpose == Purpose::Tripwire && dial.tally_silence(error) {
            self.outcomes.push((key, Outcome::Silent));
        }
        let addresses = &shared.members[peer].addresses;
        if let Some(address) = addresses.get(route) {
            lock(&shared.obstacles).insert(peer, format!("connecting to {address}: {error}"));
        }
        let next = (route + 1) % addresses.len().max(1);
        dial.route = Some(next);
        dial.rounds += u32::from(next == 0 && error.kind() == TimedOut);
        if error.kind() != ConnectionRefused {
            (dial.refusals, dial.refused_since) = (0, None);
            return;
        }
        dial.refusals += 1;
        let since = *dial.refused_since.get_or_insert_with(Instant::now);
        if dial.refusals > addresses.len() && since.elapsed() >= REFUSAL_GRACE {
            self.cancel(key);
            self.outcomes.push((key, Outcome::Refused));
        }
    }
}

/// Whether `error` means that nothing came back from the host.
fn is_silence(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown | PermissionDenied
    ) || error.raw_os_error() == Some(libc::EHOSTDOWN)
}

fn is_wanted((peer, purpose): Key, shared: &Shared) -> bool {
    match purpose {
        Purpose::Control | Purpose::Tripwire => true,
        Purpose::Link(_) => {
            shared.inbox(purpose).is_some_and(|inbox| !inbox.contents().linked.contains_key(&peer))
        }
        Purpose::Stripe { .. } | Purpose::Segment { .. } => shared.inbox(purpose).is_some(),
    }
}

impl Dial {
    fn has_proved(&self) -> bool {
        matches!(self.attempt, Some(Attempt { stage: Stage::Proved(_), .. }))
    }

    /// Counts an attempt that failed, and says whether that completes a silence.
    fn tally_silence(&mut self, error: &io::Error) -> bool {
        let (mut silence, since) = self.unanswered;
        if is_silence(error) {
            silence += since.elapsed().min(LONGEST_UNANSWERED);
        }
        let is_complete = silence >= SILENCE_LIMIT;
        self.unanswered = (if is_complete { Duration::ZERO } else { silence }, Instant::now());
        is_complete
    }

    fn pause(&mut self, keys: &mut HashMap<Token, Key>) {
        if let Some(attempt) = self.attempt.take() {
            keys.remove(&attempt.token);
        }
        self.due =
            Some(Instant::now() + LONGEST_PAUSE.min(FIRST_PAUSE * (1 << self.pauses.min(10))));
        self.pauses += 1;
    }
}

impl Attempt {
    fn advance(&mut self, shared: &Shared) -> io::Result<Option<Verdict>> {
        let stranger = || io::Error::other("what answers there is not this job's rank");
        if matches!(self.stage, Stage::Connecting) {
            if !self.exchange.send(&self.hello, None)? {
                return Ok(None);
            }
            self.stage = Stage::Greeted;
        }
        while let Some(heard) = self.exchange.receive()? {
            let Some(initiator) = self.initiator.take() else {
                return self.exchange.open_verdict(&heard).map(Some);
            };
            let finished = message(&heard).and_then(|reply| initiator.finish(reply));
            let (session, proof) = finished.map_err(|_| stranger())?;
            self.exchange.session = Some(session);
            shared.check_user(&self.exchange)?;
            let needs_ring = self.exchange.is_local && matches!(self.purpose, Purpose::Link(_));
            let segment = needs_ring.then(|| Segment::create(Ring::BYTES)).transpose()?;
            let ring = segment.as_ref().map(|segment| Ring::attach(segment, true)).transpose()?;
            self.exchange.reply(&frame(&[&proof]), segment.as_ref().map(Segment::file))?;
            self.stage = Stage::Proved(ring);
        }
        Ok(None)
    }
}
