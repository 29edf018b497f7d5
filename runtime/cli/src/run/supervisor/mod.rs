//! Runs one node's part of a job, from joining to the verdict.

mod replacing;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, PipeReader, Read};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender};
use libc::{SIGCHLD, SIGCONT, SIGINT, SIGTERM, SIGTSTP, SIGXFSZ};
use rustix::process::Signal;

use super::blame::{Evidence, Failure};
use super::bus::Bus;
use super::elastic::{Elastic, Policy, Welcome};
use super::event::{Event, Message};
use super::ranks::Ranks;
use super::relay::Relay;
use super::reports::Reports;
use super::roster::{Member, Placement, Roster};
use super::shutdown::{GRACE, KILL_PATIENCE, Phase, Shutdown};
use super::{Job, awake, guard};
use crate::exit::{self, FAILURE, SUCCESS};
use crate::{sys, text};

/// After a signal, how long to wait for other nodes, and then for whoever reads our output.
const PARTING: Duration = Duration::from_secs(2);
/// When a launcher that waits for nodes first says so, or at half its timeout. Then it waits twice
/// as long each time.
const REMINDER: Duration = Duration::from_secs(30);

/// Why the job ended badly. The first cause stands.
#[derive(Clone, Copy, Debug)]
enum Cause {
    RankFailed {
        node: usize,
    },
    LostContact,
    /// An elastic job has none left, and doesn't start again.
    NoMember,
    Other {
        status: u8,
    },
}

pub struct Supervisor {
    job: Job,
    me: Member,
    events: Receiver<Event>,
    bus: Bus,
    relay: Relay,
    ranks: Ranks,
    reports: Reports,
    roster: Roster,
    /// Once the ranks have been started.
    placement: Option<Placement>,
    elastic: Option<Elastic>,
    shutdown: Shutdown,
    cause: Option<Cause>,
    /// Of this node's ranks.
    failures: Vec<Failure>,
    /// From the nodes that are done.
    evidence: BTreeMap<usize, Evidence>,
    /// What may explain that nodes are missing.
    obstacles: Vec<String>,
    next_reminder: Duration,
    interrupts: usize,
    has_reached_hub: bool,
    is_hub_away: bool,
    /// The nodes of an elastic job that the user has been told are not answering.
    silent: BTreeSet<usize>,
    /// Told to go, so no wait may be long.
    is_hurried: bool,
    /// There is no longer any use in waiting for other nodes.
    is_alone: bool,
    /// The ranks alone have been asked to end, and have long to do so.
    is_on_notice: bool,
}

impl Supervisor {
    pub fn start(mut job: Job, welcome: Option<Welcome>, from_guard: PipeReader) -> Result<Self> {
        let (sender, events) = crossbeam_channel::unbounded();
        awake::start()?;
        watch_signals(from_guard, sender.clone())?;
        let ranks = Ranks::prepare(&job)?;
        let elastic =
            job.replacements.map(|_| Elastic::open(&job, welcome, sender.clone())).transpose()?;
        let contact = elastic.as_ref().map(Elastic::address);
        let me = Member {
            node: job.node,
            nodes: job.nodes,
            ranks: job.ranks,
            host: rankwise_settings::host::name(),
            pid: rustix::process::getppid().map_or(0, |guard| guard.as_raw_pid()),
            id: sys::random_id()?,
            contact_port: contact.map(|address| address.port()),
        };
        Ok(Self {
            ranks,
            bus: Bus::open(&mut job, &me, sender.clone())?,
            reports: Reports::open(contact, sender.clone())?,
            next_reminder: REMINDER.min(job.timeout / 2),
            relay: Relay::start(sender)?,
            job,
            me,
            events,
            roster: Roster::default(),
            placement: None,
            elastic,
            shutdown: Shutdown::new(),
            cause: None,
            failures: Vec::new(),
            evidence: BTreeMap::new(),
            obstacles: Vec::new(),
            interrupts: 0,
            has_reached_hub: false,
            is_hub_away: false,
            silent: BTreeSet::new(),
            is_hurried: false,
            is_alone: false,
            is_on_notice: false,
        })
    }

    /// Returns the launcher's exit status.
    pub fn run(mut self) -> u8 {
        if let Job { node, nodes: nodes @ 2.., master, .. } = &self.job {
            self.relay.note(format!("node {node} of {nodes}: meeting the others at {master}"));
        }
        self.say_how_to_join();
        while self.shutdown.phase() != Phase::Done || !self.may_leave() {
            let (reminder, tick) = (self.remind(), self.policy().map(|_| replacing::TICK));
            let time_left = [self.shutdown.time_left(), reminder, tick].into_iter().flatten().min();
            if let Some(event) = self.next_event(time_left) {
                self.handle(event);
            }
            self.tend_processes();
            if self.shutdown.take_expired() {
                self.end_phase();
            }
        }
        let status = self.verdict();
        // Otherwise the bus may still be trying to connect.
        if self.has_reached_hub && !self.is_hub_away {
            self.bus.close();
            self.wait_for(|event| matches!(event, Event::BusClosed).then_some(()));
        }
        self.relay.finish();
        let complete = self.wait_for(|event| match event {
            Event::OutputEnded { complete } => Some(*complete),
            _ => None,
        });
        self.linger();
        if complete == Some(true) { status } else { status.max(FAILURE) }
    }

    fn may_leave(&mut self) -> bool {
        let is_settled = self.policy().map(|policy| policy.is_settled());
        self.is_alone || is_settled.unwrap_or_else(|| self.roster.all_done())
    }

    fn next_event(&self, time_left: Option<Duration>) -> Option<Event> {
        match time_left {
            Some(time_left) => self.events.recv_timeout(time_left).ok(),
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
            Event::Hub { is_away } => self.track_hub(is_away),
            Event::Surveyed { generation, finding } => {
                self.policy().into_iter().for_each(|it| it.surveyed(generation, finding.clone()));
            }
            Event::BusFailed(_) if self.policy().is_some() => self.track_hub(true),
            Event::BusFailed(reason) => {
                self.is_alone = true;
                self.lose_contact(reason);
            }
            Event::Note(text) => self.relay.note(text),
            Event::Obstacle(reason) => self.obstacles = vec![reason],
            Event::OutputLost if !self.job.keep_going && self.shutdown.phase() < Phase::Grace => {
                self.stop_everywhere(
                    "stopping, as output is being lost".into(),
                    FAILURE,
                    Signal::TERM,
                );
            }
            Event::ChildChanged | Event::Reported | Event::BusClosed => {}
            Event::OutputLost | Event::OutputEnded { .. } => {}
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
        if number != SIGTERM {
            self.end_notice(signal);
        } else if self.give_notice() {
            return;
        }
        self.hurry(format!("got {}", text::signal(number)), exit::of_signal(number), signal);
        self.interrupts += usize::from(from_guard && number == SIGINT);
        if self.interrupts > 1 {
            self.shutdown.advance(Phase::Killing, Some(KILL_PATIENCE));
        }
    }

    fn hear(&mut self, message: Message) {
        let here = self.job.node;
        if !std::mem::replace(&mut self.has_reached_hub, true) {
            self.obstacles.clear();
        }
        if self.hear_elastic(&message) {
            return;
        }
        match message {
            Message::Join(member) => self.admit(&member),
            Message::Failing { node } => {
                self.cause.get_or_insert(Cause::RankFailed { node });
                // This node's own has been acted on, as the hub may be out of reach.
                if node != here {
                    self.ranks.note_first_failure();
                    self.begin_grace();
                }
            }
            Message::TurnedAway(reason) => self.obstacles.push(reason),
            Message::Stop { node, reason } if node != here => {
                self.stop(format!("{}: {reason}", self.roster.name(node)), FAILURE, Signal::TERM);
            }
            Message::Stop { .. } | Message::Elastic(_) => {}
            Message::Done { node, evidence } => {
                self.roster.mark_done(node);
                self.evidence.insert(node, evidence);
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
            if *member == self.me && self.job.node > 0 && !self.roster.is_complete() {
                self.relay.note(format!("node {} has joined node 0", self.job.node));
            }
            self.shutdown.end_within(self.job.timeout);
            self.start_ranks();
        }
    }

    /// Does nothing until every node has joined.
    fn start_ranks(&mut self) {
        let Some(placement) = self.roster.placement(self.job.node) else { return };
        if !self.shutdown.advance(Phase::Running, None) {
            return;
        }
        let ranks = Vec::from_iter((placement.first_rank..).take(self.job.ranks));
        self.placement = Some(placement);
        self.policy().into_iter().for_each(|policy| policy.begin(&ranks));
        if let Err(error) = self.spawn(&ranks, self.job.join.is_some()) {
            // As in a shell.
            let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            let reason = format!("cannot start {}: {error}", self.job.program.display());
            self.stop_everywhere(reason, status, Signal::TERM);
        }
    }

    /// After an error, the ranks started so far are still running.
    fn spawn(&mut self, ranks: &[usize], are_newcomers: bool) -> io::Result<()> {
        let elastic = self.elastic.as_mut().filter(|_| are_newcomers);
        let newcomer = elastic.map(Elastic::newcomer).transpose().map_err(io::Error::other)?;
        let Some(placement) = &self.placement else { return Ok(()) };
        let setting = (&self.job, placement, newcomer.as_ref());
        ranks
            .iter()
            .try_for_each(|&rank| self.ranks.spawn(rank, setting, &self.relay, &self.reports))
    }

    /// Says now and then who is missing, and returns how long until it would next.
    fn remind(&mut self) -> Option<Duration> {
        let waited = awake::now();
        if self.shutdown.phase() != Phase::Forming
            || self.job.nodes == 1 && self.obstacles.is_empty()
        {
            return None;
        }
        if waited >= self.next_reminder && self.next_reminder < self.job.timeout {
            let (missing, obstacles) = self.missing();
            let time = std::mem::replace(&mut self.next_reminder, waited * 2);
            self.relay.note(format!("still waiting for {missing} after {time:.0?}{obstacles}"));
        }
        self.next_reminder.checked_sub(waited)
    }

    /// The nodes that this one waits for, and a sentence's end with what is known of why.
    fn missing(&self) -> (String, String) {
        let joined = self.roster.nodes();
        let awaited = if joined.is_empty() { 0..1 } else { 0..self.job.nodes };
        let missing = Vec::from_iter(awaited.filter(|node| joined.binary_search(node).is_err()));
        let obstacles = self.obstacles.iter().map(|obstacle| format!("; {obstacle}"));
        (text::numbered("node", &missing), obstacles.collect())
    }

    fn begin_grace(&mut self) {
        if !self.job.keep_going && self.shutdown.phase() == Phase::Running {
            self.shutdown.advance(Phase::Grace, Some(GRACE));
        }
    }

    fn tend_processes(&mut self) {
        let mut failures = self.ranks.reap();
        // Once ranks have been asked to end, how they do so is no news.
        if self.shutdown.phase() >= Phase::Asked {
            failures.clear();
        }
        match self.policy() {
            Some(_) => self.tend_elastic(failures),
            None => self.end_job_for(failures),
        }
        let is_waiting = self.policy().is_some_and(|policy| policy.is_waiting());
        match self.shutdown.phase() {
            Phase::Forming | Phase::Done => {}
            _ if is_waiting => {}
            _ if !self.ranks.any_process_left() => self.announce_done(),
            Phase::Killing => self.ranks.signal(Signal::KILL),
            _ if self.ranks.running().is_empty() => {
                // A wrapper may have died of the signal that was meant for its child.
                if std::mem::take(&mut self.is_on_notice) {
                    self.ranks.signal(Signal::TERM);
                }
                self.shutdown.advance(Phase::Grace, Some(GRACE));
            }
            _ => {}
        }
    }

    fn end_job_for(&mut self, failures: Vec<Failure>) {
        let (node, phase) = (self.job.node, self.shutdown.phase());
        for failure in failures {
            if self.job.keep_going {
                self.relay.note(format!("rank {} failed: {}", failure.rank, failure.ending));
            }
            if self.failures.is_empty() {
                self.bus.post(Message::Failing { node });
                self.begin_grace();
            }
            self.failures.push(failure);
        }
        // After reaping, so that the last words of those ranks are in.
        if self.reports.read(phase >= Phase::Asked) && self.job.keep_going {
            self.ranks.forget_first_failure();
        }
    }

    fn end_phase(&mut self) {
        let left = match &self.ranks.running()[..] {
            [] => "processes that the ranks left behind".to_owned(),
            ranks => text::numbered("rank", ranks),
        };
        match self.shutdown.phase() {
            Phase::Forming => {
                let ((missing, obstacles), timeout) = (self.missing(), self.job.timeout);
                let reason = format!("{missing} did not join within {timeout:?}{obstacles}");
                self.stop_everywhere(reason, FAILURE, Signal::TERM);
            }
            Phase::Running | Phase::Grace => {
                self.relay.note(format!("stopping {left}"));
                self.ask_to_end(Signal::TERM);
            }
            Phase::Asked => {
                let time = self.shutdown.allowance();
                self.relay.note(format!("killing {left} after {time:?}"));
                self.shutdown.advance(Phase::Killing, Some(KILL_PATIENCE));
            }
            Phase::Killing => {
                self.relay.note(format!("giving up on {left}: SIGKILL has no effect"));
                self.cause.get_or_insert(Cause::Other { status: FAILURE });
                self.policy().into_iter().for_each(Policy::halt);
                self.announce_done();
            }
            Phase::Done => self.is_alone = true,
        }
    }

    fn lose_contact(&mut self, reason: String) {
        self.cause.get_or_insert(Cause::LostContact);
        if self.job.keep_going && self.shutdown.phase() != Phase::Forming {
            self.relay.note(reason);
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
        if self.policy().is_some_and(|policy| !policy.is_finished()) {
            // The job might have got over a rank's failure.
            self.cause.take_if(|cause| matches!(cause, Cause::RankFailed { .. }));
        }
        self.policy().into_iter().for_each(Policy::halt);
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
        let mut failures = std::mem::take(&mut self.failures);
        failures.extend(self.ranks.take_unaware(&self.reports));
        // Otherwise the first failure has ended the job, whatever the survivors made of it.
        let left_out = self.reports.left_out().iter().filter(|_| self.job.keep_going);
        let (verdicts, left_out) = (self.reports.verdicts(), left_out.copied().collect());
        let (node, mut evidence) = (self.job.node, Evidence { failures, verdicts, left_out });
        let stop = self.reports.stop();
        if let Some(policy) = self.policy() {
            // Ranks that have been renumbered mean others by the numbers in their verdicts.
            if policy.has_formed() {
                evidence = Evidence { verdicts: Vec::from_iter(stop), ..Evidence::default() };
            }
            let standby;
            (standby, evidence.failures) = policy.done();
            standby.into_iter().for_each(|message| self.bus.post(message));
        }
        self.evidence.insert(node, evidence.clone());
        self.bus.post(Message::Done { node, evidence });
    }

    /// Says why the job failed, if a rank did, and returns the exit status.
    fn verdict(&mut self) -> u8 {
        let first_node = match self.cause {
            Some(Cause::Other { status }) => return status,
            Some(Cause::RankFailed { node }) => Some(node),
            Some(Cause::LostContact | Cause::NoMember) | None => None,
        };
        let first = first_node.and_then(|node| self.evidence.remove(&node));
        let mut evidence = first.unwrap_or_default();
        std::mem::take(&mut self.evidence).into_values().for_each(|more| evidence.extend(more));
        let Some(finding) = evidence.finding() else {
            if let Some(node) = first_node {
                self.relay.note(format!("a rank failed on {}", self.roster.name(node)));
            }
            return if self.cause.is_some() { FAILURE } else { SUCCESS };
        };
        let lines = evidence.describe(&finding, &self.roster, self.job.is_relaunch);
        lines.into_iter().for_each(|line| self.relay.note(line));
        finding.status
    }

    /// Waits for an event that `wanted` accepts, but not for long after a signal.
    fn wait_for<T>(&mut self, wanted: impl Fn(&Event) -> Option<T>) -> Option<T> {
        let mut deadline = None;
        loop {
            deadline = deadline.or(self.is_hurried.then(|| awake::now() + PARTING));
            match self.next_event(deadline.map(|it| it.saturating_sub(awake::now())))? {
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
    // With SIGXFSZ caught, a log that reaches `ulimit -f` gives an error like a full disk.
    let (mut signals, direct) = (guard::catch_signals(&[SIGCHLD, SIGXFSZ])?, events.clone());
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
