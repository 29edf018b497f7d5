//! Node 0's thread, which puts the launchers' messages in order and notices who has gone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, TcpListener};
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::Sender;
use rustix::event::{Timespec, poll};

use super::acceptor::{Acceptor, Arrival};
use super::link::{Break, Link};
use super::protocol::{ABSENCE, Answer, CLOSE_TIMEOUT, Call, Ends, Hello, SILENCE_TIMEOUT};
use crate::run::event::{Event, Message, Notice};
use crate::run::roster::{Member, Roster};
use crate::run::{Job, awake};

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// Launchers of other jobs can add no more than this to the log.
const MAX_TURNED_AWAY: usize = 4;

/// One launcher, through all its links.
struct Session {
    member: Member,
    /// False if it conflicts with the roster, which it stays only to hear.
    is_member: bool,
    has_gone: bool,
    /// The log says that it is there. Only in an elastic job.
    is_present: bool,
    link: Option<Box<Link>>,
    last_heard: Duration,
    /// How many of its messages are in the log, and how much of the log it has been sent.
    posted: usize,
    told: usize,
    /// The addresses from which its ranks may come.
    sources: BTreeSet<IpAddr>,
    /// Addresses change on the way, so its kernel knows its connections by others than ours.
    is_translated: bool,
    /// Only the first link that is tampered with gets a note.
    was_tampered: bool,
}

pub struct Hub {
    acceptor: Acceptor,
    marks: BTreeMap<String, String>,
    silence: Duration,
    is_elastic: bool,
    log: Vec<Message>,
    roster: Roster,
    /// This node's own comes first.
    sessions: Vec<Session>,
    turned_away: BTreeSet<String>,
    events: Sender<Event>,
}

impl Hub {
    pub fn new(
        listener: TcpListener,
        job: &Job,
        me: &Member,
        events: Sender<Event>,
    ) -> Result<Self> {
        let mut hub = Self {
            acceptor: Acceptor::new(listener, &job.token, events.clone())?,
            marks: job.marks.clone(),
            silence: job.timeout.min(SILENCE_TIMEOUT),
            is_elastic: job.replacements.is_some(),
            log: Vec::new(),
            roster: Roster::default(),
            sessions: Vec::new(),
            turned_away: BTreeSet::new(),
            events,
        };
        hub.enrol(me.clone());
        Ok(hub)
    }

    /// Returns once this node has left, and the others have too or have had their time.
    pub fn run(mut self) {
        let mut closing = None;
        loop {
            for index in self.wait() {
                self.listen_to(index);
            }
            for arrival in self.acceptor.poll() {
                match arrival {
                    Arrival::Launcher(link, hello) => self.greet(link, hello),
                    Arrival::Impostor(ends, fault) => {
                        self.turn_away(format!("a launcher at {} {fault}", ends.client.ip()));
                    }
                    Arrival::Client(ticket, ends) => self.challenge(ticket, ends),
                }
            }
            self.give_up_on_the_silent();
            self.tell_all();
            if self.sessions[0].has_gone {
                let is_empty = self.sessions.iter().all(|it| it.has_gone || self.is_absent(it));
                if is_empty || awake::since(*closing.get_or_insert(awake::now())) > CLOSE_TIMEOUT {
                    return;
                }
            }
        }
    }

    fn is_running_elastic(&self) -> bool {
        self.is_elastic && self.roster.is_complete()
    }

    fn is_absent(&self, session: &Session) -> bool {
        self.is_running_elastic() && session.is_member && !session.is_present
    }

    /// Waits up to a tick for anything to happen, and returns the sessions to which something has.
    fn wait(&self) -> Vec<usize> {
        let links = self.sessions.iter().enumerate();
        let links = links.filter_map(|(index, it)| Some((index, it.link.as_ref()?.interest())));
        let (indices, mut polled): (Vec<_>, Vec<_>) = links.unzip();
        polled.extend(self.acceptor.interests());
        // After a signal, nothing is ready.
        let _ = poll(&mut polled, Some(&TICK));
        let ready = indices.into_iter().zip(polled).filter(|(_, it)| !it.revents().is_empty());
        ready.map(|(index, _)| index).collect()
    }

    fn listen_to(&mut self, index: usize) {
        let is_elastic = self.is_running_elastic();
        let session = &mut self.sessions[index];
        let Some(link) = &mut session.link else { return };
        let calls = match link.receive() {
            Ok(calls) => calls,
            Err(fault) => {
                if matches!(fault, Break::Tampered)
                    && !std::mem::replace(&mut session.was_tampered, true)
                {
                    let Member { node, host, .. } = &session.member;
                    let note =
                        format!("node {node} ({host}) {fault}; waiting for it to call again");
                    let _ = self.events.send(Event::Note(note));
                }
                return session.link = None;
            }
        };
        session.last_heard = link.last_heard();
        for call in calls {
            match call {
                Call::Post(message) if session.is_member => {
                    session.posted += 1;
                    match &message {
                        Message::Done { node, .. } => _ = self.roster.mark_done(*node),
                        Message::Elastic(Notice::Restart { nodes }) => {
                            self.roster.restart(nodes);
                            if let Err(error) = self.acceptor.renew_store() {
                                let reason = format!("cannot serve a new store: {error}");
                                self.log.extend([message, Message::Stop { node: 0, reason }]);
                                continue;
                            }
                        }
                        _ => {}
                    }
                    self.log.push(message);
                }
                Call::Vouch { ticket, is_ours } => self.acceptor.settle(ticket, is_ours),
                Call::Leave => {
                    link.send(&Answer::Goodbye);
                    session.has_gone = true;
                    let node = session.member.node;
                    // It gave up before it knew that the job had begun, so no `Done` will come.
                    let is_early = session.is_member && self.roster.mark_done(node);
                    if is_elastic && session.is_member {
                        self.log.push(Message::Elastic(Notice::Left { node }));
                    } else if is_early {
                        self.log.push(Message::Lost { node });
                    }
                }
                Call::Post(_) | Call::Hello(_) => {}
            }
        }
    }

    fn greet(&mut self, mut link: Box<Link>, hello: Hello) {
        let Ok(ends) = Ends::of_accepted(link.stream()) else { return };
        let index = match self.place(&hello) {
            Ok(index) => index,
            Err(reason) => {
                link.send(&Answer::Refused(reason));
                return link.flush();
            }
        };
        let session = &mut self.sessions[index];
        link.send(&Answer::Welcome { posted: session.posted });
        (session.told, session.last_heard) = (hello.heard, link.last_heard());
        session.link = Some(link);
        session.is_translated = hello.ends != ends;
        session.sources.insert(ends.client.ip());
        if self.is_elastic && session.is_member && !std::mem::replace(&mut session.is_present, true)
        {
            let (node, ip) = (session.member.node, ends.client.ip());
            self.log.push(Message::Elastic(Notice::Present { node, ip }));
        }
        if !session.is_translated {
            session.sources.extend(hello.sources);
        }
        // Its last link may have broken with questions under way.
        for (ticket, ends) in self.acceptor.unsettled() {
            if self.sessions[index].sources.contains(&ends.client.ip()) {
                self.challenge(ticket, ends);
            }
        }
    }

    /// Finds or makes a launcher's session, or says what this hub does that rules it out.
    fn place(&mut self, Hello { member, marks, heard, .. }: &Hello) -> Result<usize, String> {
        match self.sessions.iter().position(|session| session.member == *member) {
            Some(index) if !self.sessions[index].has_gone => return Ok(index),
            Some(_) => return Err("has given this node up".into()),
            None if *heard > 0 => return Err("runs another job by now".into()),
            None => {}
        }
        if let Some((name, ours, theirs)) = crate::run::outer::contrast(&self.marks, marks) {
            let host = &member.host;
            self.turn_away(format!("a launcher on {host} has {name} {theirs}, not {ours}"));
            return Err(format!("runs another job, whose {name} is {ours} and not {theirs}"));
        }
        // In a script of several jobs, a node may call for the next before this one has closed.
        let has_left = |it: &Session| it.has_gone && it.is_member;
        let is_ending = if self.roster.is_complete() {
            self.roster.all_done() || self.sessions[0].has_gone
        } else {
            self.sessions.iter().any(has_left)
        };
        if is_ending {
            return Err("is still ending an earlier job".into());
        }
        Ok(self.enrol(member.clone()))
    }

    fn enrol(&mut self, member: Member) -> usize {
        self.log.push(Message::Join(member.clone()));
        self.sessions.push(Session {
            is_member: self.roster.join(&member).is_ok(),
            member,
            has_gone: false,
            is_present: false,
            link: None,
            last_heard: awake::now(),
            posted: 0,
            told: 0,
            sources: BTreeSet::new(),
            is_translated: false,
            was_tampered: false,
        });
        self.sessions.len() - 1
    }

    /// Lets the nodes that wait for a launcher know why it may not have come.
    fn turn_away(&mut self, account: String) {
        let has_room = !self.roster.is_complete() && self.turned_away.len() < MAX_TURNED_AWAY;
        if has_room && self.turned_away.insert(account.clone()) {
            self.log.push(Message::TurnedAway(account));
        }
    }

    /// Asks the launchers at a client's address whether it is theirs.
    fn challenge(&mut self, ticket: u64, ends: Ends) {
        let mut asked = 0;
        for session in self.sessions.iter_mut().filter(|it| it.is_member && !it.has_gone) {
            if session.sources.contains(&ends.client.ip()) {
                if session.is_translated {
                    return self.acceptor.settle(ticket, true);
                }
                asked += 1;
                session.link.iter_mut().for_each(|it| it.send(&Answer::Challenge { ticket, ends }));
            }
        }
        self.acceptor.challenge(ticket, asked);
    }

    fn give_up_on_the_silent(&mut self) {
        let (now, is_elastic) = (awake::now(), self.is_running_elastic());
        // Whether this node reaches itself is for its own caller to say.
        for session in self.sessions.iter_mut().skip(1).filter(|session| !session.has_gone) {
            let silence = now.saturating_sub(session.last_heard);
            if is_elastic && session.is_member {
                if silence > ABSENCE && std::mem::take(&mut session.is_present) {
                    session.link = None;
                    self.log.push(Message::Lost { node: session.member.node });
                }
            } else if silence > self.silence {
                (session.has_gone, session.link) = (true, None);
                if session.is_member {
                    self.roster.mark_done(session.member.node);
                    self.log.push(Message::Lost { node: session.member.node });
                }
            }
        }
        self.sessions.retain(|session| session.is_member || session.link.is_some());
    }

    fn tell_all(&mut self) {
        for Session { link, told, .. } in &mut self.sessions {
            let Some(link) = link else { continue };
            for message in self.log.iter().skip(std::mem::replace(told, self.log.len())) {
                link.send(&Answer::Heard(message.clone()));
            }
            link.flush();
        }
    }
}
