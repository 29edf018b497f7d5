//! A launcher's thread that stays in touch with the hub, over as many links as it takes.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use rankwise_transport::net::{self, HostPort, Peer, deadline_after, identify_peer};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::link::{Break, Link, Side};
use super::protocol::{ABSENCE, Answer, CLOSE_TIMEOUT, Call, Ends, Hello, SILENCE_TIMEOUT};
use crate::run::event::{Event, Message};
use crate::run::roster::Member;
use crate::run::{Job, awake};

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
const DIAL_TIME: Duration = Duration::from_secs(1);
const REDIAL_PAUSE: Duration = Duration::from_millis(200);
/// A link that is silent this long may have been forgotten by a firewall, so a new one is tried.
const STALE: Duration = Duration::from_secs(10);
/// If the hub's host says for this long that nothing listens, the hub has died.
const VACANCY: Duration = Duration::from_secs(10);
/// An altered handshake looks like another token, so a running job believes only so many in a row.
const FOREIGN_HANDSHAKES: u32 = 10;

/// Why a link is gone, or was never made.
enum Failure {
    Unreachable(net::NetError),
    Broken(Break),
    Refused(String),
    Silent,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Broken(Break::Io(error))
    }
}

pub struct Caller {
    master: HostPort,
    token: String,
    marks: BTreeMap<String, String>,
    me: Member,
    timeout: Duration,
    is_elastic: bool,
    events: Sender<Event>,
    /// All that this node has posted, which is a few messages for each start of the job.
    posts: Vec<Message>,
    /// How much of the log has been delivered.
    heard: usize,
    last_heard: Duration,
    /// Since when the supervisor has wanted to leave.
    leaving: Option<Duration>,
}

impl Caller {
    pub fn new(job: &Job, me: &Member, events: Sender<Event>) -> Self {
        Self {
            master: job.master.clone(),
            token: job.token.clone(),
            marks: job.marks.clone(),
            me: me.clone(),
            timeout: job.timeout,
            is_elastic: job.replacements.is_some(),
            events,
            posts: Vec::new(),
            heard: 0,
            last_heard: awake::now(),
            leaving: None,
        }
    }

    /// Asks once to join, and says whether the hub took this launcher for one of its job.
    pub fn probe(self) -> bool {
        let Ok(mut link) = self.dial() else { return false };
        while awake::since(link.last_heard()) < DIAL_TIME * 3 {
            link.flush();
            let _ = poll(&mut [link.interest()], Some(&TICK));
            match link.receive().as_deref() {
                Ok([]) => {}
                answers => return matches!(answers, Ok([Answer::Welcome { .. }, ..])),
            }
        }
        false
    }

    /// Carries messages until `unsent` is closed. The error is for the user.
    pub fn run(mut self, unsent: &Receiver<Message>, woken: &PipeReader) -> Result<(), String> {
        let (mut vacant_since, mut has_complained, mut was_tampered) = (None, false, false);
        // What last turned this launcher away, which may have gone by the time that it gives up.
        let (mut refusal, mut failed_handshakes) = (None, 0);
        loop {
            let Err(failure) = self.dial().and_then(|link| self.talk(link, unsent, woken)) else {
                return Ok(());
            };
            self.collect(unsent);
            let is_vacant = matches!(&failure, Failure::Unreachable(error)
                if error.io_kind() == Some(io::ErrorKind::ConnectionRefused));
            vacant_since = vacant_since.or(Some(awake::now())).filter(|_| is_vacant);
            let is_refused = matches!(failure, Failure::Refused(_));
            let seems_foreign = matches!(failure, Failure::Broken(Break::OtherToken));
            failed_handshakes = if seems_foreign { failed_handshakes + 1 } else { 0 };
            let is_doubted = self.heard > 0 && (1..FOREIGN_HANDSHAKES).contains(&failed_handshakes);
            let is_foreign = seems_foreign && !is_doubted;
            let mut reason = self.describe(&failure);
            if is_doubted {
                reason += ", or the handshake was altered on the way";
            }
            if (is_doubted || matches!(failure, Failure::Broken(Break::Tampered)))
                && !std::mem::replace(&mut was_tampered, true)
            {
                let _ = self.events.send(Event::Note(format!("{reason}; calling it again")));
            }
            if is_refused || is_foreign {
                refusal = Some(reason.clone());
            } else if let (Some(refusal), 0) = (&refusal, self.heard) {
                reason = format!("{reason}; when it last answered, {refusal}");
            }
            if let Some(since) = self.leaving {
                if is_vacant || is_refused || is_foreign || awake::since(since) > CLOSE_TIMEOUT {
                    return Ok(());
                }
            } else if self.heard > 0 && self.is_elastic && !is_refused && !is_foreign {
                // The job goes on without the hub, which may come back at any time.
                if awake::since(self.last_heard) > ABSENCE || is_vacant {
                    let _ = self.events.send(Event::Hub { is_away: true });
                }
            } else if self.heard > 0 {
                let is_dead = vacant_since.is_some_and(|since| awake::since(since) > VACANCY);
                if is_dead || is_refused || is_foreign || self.is_overdue() {
                    return Err(format!("lost contact with node 0: {reason}"));
                }
            } else if self.is_overdue() {
                return Err(format!("cannot reach node 0: {reason}"));
            } else {
                if is_foreign && !std::mem::replace(&mut has_complained, true) {
                    let note = format!("{reason}; waiting in case it belongs to an earlier job");
                    let _ = self.events.send(Event::Note(note));
                }
                let _ = self.events.send(Event::Obstacle(reason));
            }
            thread::sleep(REDIAL_PAUSE);
        }
    }

    /// Node 0 may start as late as the timeout allows, but must then answer sooner.
    fn is_overdue(&self) -> bool {
        let limit = if self.heard > 0 { self.timeout.min(SILENCE_TIMEOUT) } else { self.timeout };
        awake::since(self.last_heard) > limit
    }

    fn describe(&self, failure: &Failure) -> String {
        let what = match failure {
            Failure::Unreachable(error) => return error.to_string(),
            Failure::Broken(fault) => fault.to_string(),
            Failure::Refused(reason) => reason.clone(),
            Failure::Silent => "does not answer".into(),
        };
        format!("the launcher at {} {what}", self.master)
    }

    fn dial(&self) -> Result<Link, Failure> {
        let stream = net::connect(&self.master, deadline_after(DIAL_TIME));
        let stream = stream.map_err(Failure::Unreachable)?;
        let hello = Hello {
            member: self.me.clone(),
            marks: self.marks.clone(),
            heard: self.heard,
            ends: Ends::of_dialled(&stream)?,
            sources: sources(&self.master),
        };
        let mut link = Link::new(stream, Side::Caller, &self.token)?;
        link.send(&Call::Hello(hello));
        Ok(link)
    }

    /// Uses one link until this node has left.
    fn talk(
        &mut self,
        mut link: Link,
        unsent: &Receiver<Message>,
        mut woken: &PipeReader,
    ) -> Result<(), Failure> {
        // Known once the hub has said how many posts it has.
        let (mut sent, mut has_said_leave) = (None, false);
        loop {
            self.collect(unsent);
            if let Some(sent) = &mut sent {
                for post in self.posts.iter().skip(std::mem::replace(sent, self.posts.len())) {
                    link.send(&Call::Post(post.clone()));
                }
                if self.leaving.is_some() && !std::mem::replace(&mut has_said_leave, true) {
                    link.send(&Call::Leave);
                }
            }
            link.flush();
            let mut polled = [link.interest(), PollFd::new(woken, PollFlags::IN)];
            // The waker's pipe stays ready once the supervisor has closed it.
            let _ = poll(&mut polled[..if self.leaving.is_some() { 1 } else { 2 }], Some(&TICK));
            if !polled[1].revents().is_empty() {
                let _ = woken.read(&mut [0; 64]);
            }
            for answer in link.receive().map_err(Failure::Broken)? {
                match answer {
                    Answer::Welcome { posted } => {
                        sent = Some(posted);
                        let _ = self.events.send(Event::Hub { is_away: false });
                    }
                    Answer::Refused(reason) => return Err(Failure::Refused(reason)),
                    Answer::Heard(message) => {
                        self.heard += 1;
                        let _ = self.events.send(Event::Heard(message));
                    }
                    Answer::Challenge { ticket, ends } => {
                        let is_ours = is_ours(ends, link.stream().local_addr()?);
                        link.send(&Call::Vouch { ticket, is_ours });
                    }
                    Answer::Goodbye => return Ok(()),
                }
            }
            if sent.is_some() {
                self.last_heard = link.last_heard();
            }
            // Even the last try gets time for an answer, which may say what is wrong.
            let patience = if self.is_overdue() { DIAL_TIME } else { STALE };
            if awake::since(link.last_heard()) > patience {
                return Err(Failure::Silent);
            }
        }
    }

    fn collect(&mut self, unsent: &Receiver<Message>) {
        loop {
            match unsent.try_recv() {
                Ok(message) => self.posts.push(message),
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Disconnected) => {
                    self.leaving.get_or_insert(awake::now());
                    return;
                }
            }
        }
    }
}

/// The addresses from which this host reaches each of node 0's, as a rank may pick another than we.
fn sources(master: &HostPort) -> Vec<IpAddr> {
    let source = |address: SocketAddr| {
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // This only chooses a route, and sends nothing.
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(address).and_then(|()| socket.local_addr()).ok()
    };
    let addresses = master.resolve().unwrap_or_default().into_iter().take(16);
    addresses.filter_map(source).map(|address| address.ip().to_canonical()).collect()
}

/// Whether this user made the connection. A link-local address takes its interface from `own`.
fn is_ours(Ends { mut client, server }: Ends, own: SocketAddr) -> bool {
    if let (SocketAddr::V6(client), SocketAddr::V6(own)) = (&mut client, own) {
        client.set_scope_id(own.scope_id());
    }
    match identify_peer(server, client) {
        Ok(peer) => peer == Peer::SameUser,
        // On a kernel that cannot tell users apart, a host has to count as one.
        Err(error) => error.kind() == io::ErrorKind::Unsupported,
    }
}
