//! Runs one node's part of a job, from joining to the verdict.

use std::collections::BTreeMap;
use std::io::{self, BufReader, PipeReader, Read};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender};
use libc::{SIGCHLD, SIGCONT, SIGINT, SIGTSTP};
use rustix::process::Signal;

use super::blame::{self, Failure};
use super::bus::Bus;
use super::ranks::Ranks;
use super::relay::Relay;
use super::roster::{Member, Message, Roster};
use super::shutdown::{GRACE, KILL_PATIENCE, Phase, Shutdown};
use super::{Event, Job, guard};
use crate::status::{self, FAILURE, SUCCESS};
use crate::{sys, text};

/// After a signal, how long to wait for other nodes, and then for whoever reads our output.
const PARTING: Duration = Duration::from_secs(2);

/// Why the job ended badly. The first cause stands.
#[derive(Clone, Copy, Debug)]
enum Cause {
    RankFailed { node: usize },
    Other { status: u8 },
}

pub struct Supervisor {
    job: Job,
    me: Member,
    events: Receiver<Event>,
    bus: Bus,
    relay: Relay,
    ranks: Ranks,
    roster: Roster,
    shutdown: Shutdown,
    cause: Option<Cause>,
    /// By node.
    failures: BTreeMap<usize, Vec<Failure>>,
    interrupts: usize,
    has_reached_store: bool,
    /// Told to go, so no wait may be long.
    is_hurried: bool,
    /// There is no longer any use in waiting for other nodes.
    is_alone: bool,
}

impl Supervisor {
    pub fn start(mut job: Job, from_guard: PipeReader) -> Result<Self> {
        let (sender, events) = crossbeam_channel::unbounded();
        watch_signals(from_guard, sender.clone())?;
        let me = Member {
            node: job.node,
            nodes: job.nodes,
            ranks: job.ranks,
            host: sys::host_name(),
            pid: rustix::process::getppid().map_or(0, |guard| guard.as_raw_pid()),
            id: sys::random_id()?,
        };
        Ok(Self {
            ranks: Ranks::prepare(&job)?,
            bus: Bus::open(&mut job, sender.clone())?,
            relay: Relay::start(sender)?,
            job,
            me,
            events,
            roster: Roster::default(),
            shutdown: Shutdown::new(),
            cause: None,
            failures: BTreeMap::new(),
            interrupts: 0,
            has_reached_store: false,
            is_hurried: false,
            is_alone: false,
        })
    }

    /// Returns the launcher's exit status.
    pub fn run(mut self) -> u8 {
        if let Job { node, nodes: nodes @ 2.., master, .. } = &self.job {
            self.relay.note(format!("node {node} of {nodes}: meeting the others at {master}"));
        }
        self.bus.post(Message::Join(self.me.clone()));
        while self.shutdown.phase() != Phase::Done || !(self.is_alone || self.roster.all_done()) {
            if let Some(event) = self.next_event(self.shutdown.next_wake()) {
                self.handle(event);
            }
            self.tend_processes();
            if self.shutdown.take_expired() {
                self.end_phase();
            }
        }
        let status = self.verdict();
        // Otherwise the bus may still be trying to connect.
        if self.has_reached_store {
            self.bus.close();
            self.wait_for(|event| matches!(event, Event::BusClosed).then_some(()));
        }
        self.relay.finish();
        let complete = self.wait_for(|event| match event {
            Event::OutputEnded { complete } => Some(*complete),
            _ => None,
        });
        if complete == Some(true) { status } else { status.max(FAILURE) }
    }

    fn next_event(&self, deadline: Option<Instant>) -> Option<Event> {
        match deadline {
            Some(deadline) => self.events.recv_deadline(deadline).ok(),
            None => self.events.recv().ok(),
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Signal { number, from_guard } => self.handle_signal(number, from_guard),
            Event::GuardDied => {
                self.hurry("the launcher was killed".into(), FAILURE, Signal::KILL);
                self.shutdown.advance(Phase::Killing, Some(KILL_PATIENCE));
            }
            Event::Heard(message) => self.hear(message),
            Event::BusFailed(reason) => {
                self.is_alone = true;
                self.lose_contact(reason);
            }
            Event::ChildChanged | Event::BusClosed | Event::OutputEnded { .. } => {}
        }
    }

    fn handle_signal(&mut self, number: i32, from_guard: bool) {
        let Some(signal) = Signal::from_named_raw(number) else { return };
        if !guard::FATAL.contains(&number) {
            // A scheduler may signal both of the launcher's processes. Ranks should hear once.
            return match number {
                _ if !from_guard => {}
                SIGTSTP => self.ranks.signal(Signal::STOP),
                SIGCONT => self.ranks.signal(signal),
                // A rank that handles the user's signals may have children that they would kill.
                _ => self.ranks.signal_ranks_only(signal),
            };
        }
        self.hurry(format!("got {}", text::signal(number)), status::of_signal(number), signal);
        self.interrupts += usize::from(from_guard && number == SIGINT);
        if self.interrupts > 1 {
            self.shutdown.advance(Phase::Killing, Some(KILL_PATIENCE));
        }
    }

    fn hear(&mut self, message: Message) {
        let here = self.job.node;
        self.has_reached_store = true;
        match message {
            Message::Join(member) => self.admit(&member),
            Message::Failing { node } => {
                self.cause.get_or_insert(Cause::RankFailed { node });
                self.ranks.note_first_failure();
                if !self.job.keep_going && self.shutdown.phase() == Phase::Running {
                    self.shutdown.advance(Phase::Grace, Some(GRACE));
                }
            }
            Message::Stop { node, reason } if node != here => {
                self.stop(format!("{}: {reason}", self.roster.name(node)), FAILURE, Signal::TERM);
            }
            Message::Stop { .. } => {}
            Message::Done { node, failures } => {
                self.roster.mark_done(node);
                self.failures.insert(node, failures);
            }
            Message::Lost { node } => {
                self.roster.mark_done(node);
                self.lose_contact(format!("{} has stopped answering", self.roster.name(node)));
            }
        }
    }

    fn admit(&mut self, member: &Member) {
        if let Err(conflict) = self.roster.join(member) {
            // A latecomer doesn't disturb a job that is already running.
            if !self.roster.is_complete() || *member == self.me {
                self.stop(conflict, FAILURE, Signal::TERM);
            }
        } else if self.roster.contains(&self.me) {
            self.shutdown.end_within(self.job.timeout);
            if let Some(placement) = self.roster.placement(self.job.node)
                && self.shutdown.advance(Phase::Running, None)
                && let Err(error) = self.ranks.spawn(&self.job, &placement, &self.relay)
            {
                // As in a shell.
                let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
                let reason = format!("cannot start {}: {error}", self.job.program.display());
                self.stop_everywhere(reason, status, Signal::TERM);
            }
        }
    }

    fn tend_processes(&mut self) {
        let (node, phase) = (self.job.node, self.shutdown.phase());
        // Once ranks have been asked to end, how they do so is no news.
        for failure in self.ranks.reap().into_iter().filter(|_| phase < Phase::Asked) {
            if self.job.keep_going {
                self.relay.note(format!("rank {} failed: {}", failure.rank, failure.ending));
            }
            if !self.failures.contains_key(&node) {
                self.bus.post(Message::Failing { node });
            }
            self.failures.entry(node).or_default().push(failure);
        }
        match phase {
            Phase::Forming | Phase::Done => {}
            _ if !self.ranks.any_process_left() => self.announce_done(),
            Phase::Killing => self.ranks.signal(Signal::KILL),
            _ if self.ranks.running().is_empty() => {
                self.shutdown.advance(Phase::Grace, Some(GRACE));
            }
            _ => {}
        }
    }

    fn end_phase(&mut self) {
        let left = match &self.ranks.running()[..] {
            [] => "processes that the ranks left behind".to_owned(),
            ranks => text::numbered("rank", ranks),
        };
        match self.shutdown.phase() {
            Phase::Forming => {
                let joined = self.roster.nodes();
                let missing: Vec<_> = (0..self.job.nodes).filter(|n| !joined.contains(n)).collect();
                let missing = text::numbered("node", &missing);
                let reason = format!("{missing} did not join within {:?}", self.job.timeout);
                self.stop_everywhere(reason, FAILURE, Signal::TERM);
            }
            Phase::Running | Phase::Grace => {
                self.relay.note(format!("stopping {left}"));
                self.ask_to_end(Signal::TERM);
            }
            Phase::Asked => {
                self.relay.note(format!("killing {left} after {:?}", self.job.kill_after));
                self.shutdown.advance(Phase::Killing, Some(KILL_PATIENCE));
            }
            Phase::Killing => {
                self.relay.note(format!("giving up on {left}: SIGKILL has no effect"));
                self.cause.get_or_insert(Cause::Other { status: FAILURE });
                self.announce_done();
            }
            Phase::Done => self.is_alone = true,
        }
    }

    fn lose_contact(&mut self, reason: String) {
        if self.job.keep_going && self.shutdown.phase() != Phase::Forming {
            self.relay.note(reason);
            self.cause.get_or_insert(Cause::Other { status: FAILURE });
        } else {
            self.stop(reason, FAILURE, Signal::TERM);
        }
    }

    fn hurry(&mut self, reason: String, status: u8, signal: Signal) {
        if !std::mem::replace(&mut self.is_hurried, true) {
            self.stop_everywhere(reason, status, signal);
            if self.shutdown.phase() == Phase::Done {
                self.shutdown.end_within(PARTING);
            }
        }
    }

    fn stop_everywhere(&mut self, reason: String, status: u8, signal: Signal) {
        if self.roster.contains(&self.me) {
            self.bus.post(Message::Stop { node: self.job.node, reason: reason.clone() });
        }
        self.stop(reason, status, signal);
    }

    fn stop(&mut self, reason: String, status: u8, signal: Signal) {
        self.relay.note(reason);
        self.cause.get_or_insert(Cause::Other { status });
        if self.shutdown.phase() == Phase::Forming {
            self.is_alone = true;
            self.shutdown.advance(Phase::Done, None);
        }
        self.ask_to_end(signal);
    }

    fn ask_to_end(&mut self, signal: Signal) {
        if self.shutdown.advance(Phase::Asked, Some(self.job.kill_after)) {
            self.ranks.signal(signal);
            // A stopped process handles no signal until it is continued.
            self.ranks.signal(Signal::CONT);
        }
    }

    fn announce_done(&mut self) {
        self.shutdown.advance(Phase::Done, self.is_hurried.then_some(PARTING));
        let failures = self.failures.get(&self.job.node).cloned().unwrap_or_default();
        self.bus.post(Message::Done { node: self.job.node, failures });
    }

    /// Says which rank failed first, if one did, and returns the exit status.
    fn verdict(&mut self) -> u8 {
        let node = match self.cause {
            None => return SUCCESS,
            Some(Cause::Other { status }) => return status,
            Some(Cause::RankFailed { node }) => node,
        };
        let mut failures = self.failures.remove(&node).unwrap_or_default();
        failures.extend(self.failures.values().flatten().cloned());
        let Some(first) = blame::first(&failures) else {
            self.relay.note(format!("a rank failed on {}", self.roster.name(node)));
            return FAILURE;
        };
        blame::describe(first, &failures).into_iter().for_each(|line| self.relay.note(line));
        first.ending.status()
    }

    /// Waits for an event that `wanted` accepts, but not for long after a signal.
    fn wait_for<T>(&mut self, wanted: impl Fn(&Event) -> Option<T>) -> Option<T> {
        let mut deadline = None;
        loop {
            deadline = deadline.or(self.is_hurried.then(|| Instant::now() + PARTING));
            match self.next_event(deadline)? {
                Event::GuardDied => self.is_hurried = true,
                Event::Signal { number, .. } => self.is_hurried |= guard::FATAL.contains(&number),
                event => {
                    if let Some(found) = wanted(&event) {
                        return Some(found);
                    }
                }
            }
        }
    }
}

fn watch_signals(from_guard: PipeReader, events: Sender<Event>) -> io::Result<()> {
    let (mut signals, direct) = (guard::catch_signals(&[SIGCHLD])?, events.clone());
    thread::Builder::new().name("signals".into()).spawn(move || {
        for number in signals.forever() {
            let _ = direct.send(match number {
                SIGCHLD => Event::ChildChanged,
                _ => Event::Signal { number, from_guard: false },
            });
        }
    })?;
    thread::Builder::new().name("guard".into()).spawn(move || {
        for byte in BufReader::new(from_guard).bytes().map_while(Result::ok) {
            let _ = events.send(Event::Signal { number: byte.into(), from_guard: true });
        }
        let _ = events.send(Event::GuardDied);
    })?;
    Ok(())
}
