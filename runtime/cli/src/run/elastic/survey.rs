//! A thread that asks the job's contact points where the job is now.
//!
//! Members exit as soon as the job ends, so only a launcher can be counted on to say that it has.
//! The hub names the launchers that founded the job. Those that joined later are looked for on the
//! members' hosts, at the ports that launchers mention to each other.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use rankwise_transport::contact::{ContactPoint, Directory, Key, Status, ask, is_absent};
use rankwise_transport::net::HostPort;

use crate::run::event::{Event, Finding};

/// A survey takes at most three questions in a row, so this bounds the time between two.
const ASK_LIMIT: Duration = Duration::from_millis(750);
const PAUSE: Duration = Duration::from_millis(500);
/// The most launchers that one survey asks, in turn, and the most ports to look for others at.
const LAUNCHERS_A_TURN: usize = 32;
const MAX_PORTS: usize = 16;
/// How often to look again where none was found, as it may have been slow or behind.
const RETRY_TURNS: usize = 16;
/// A launcher mentions a port as an applicant's number that has this in front.
const MENTION: u64 = u64::from_be_bytes(*b"launch\0\0");

#[derive(Debug)]
pub enum Order {
    /// What the launcher knows. A new generation is surveyed at once.
    Survey {
        generation: u64,
        status: Status,
    },
    Meet(HostPort),
}

pub struct Surveyor {
    point: Arc<ContactPoint>,
    key: Key,
    /// The launcher that `--join` named.
    named: Option<SocketAddr>,
    launchers: BTreeSet<SocketAddr>,
    ports: BTreeSet<u16>,
    /// Where no launcher of this job was lately.
    ruled_out: BTreeSet<SocketAddr>,
    turn: usize,
}

impl Surveyor {
    pub fn start(
        point: Arc<ContactPoint>,
        key: Key,
        named: Option<SocketAddr>,
        events: Sender<Event>,
    ) -> io::Result<Sender<Order>> {
        let ports = named.iter().chain([&point.address()]).map(SocketAddr::port).collect();
        let (launchers, ruled_out) = (named.into_iter().collect(), BTreeSet::new());
        // So that launchers don't all ask the same member.
        let turn = crate::sys::random()? as u16 as usize;
        let surveyor = Self { point, key, named, launchers, ports, ruled_out, turn };
        let (sender, orders) = crossbeam_channel::unbounded();
        thread::Builder::new()
            .name("survey".into())
            .spawn(move || surveyor.run(&orders, &events))?;
        Ok(sender)
    }

    fn run(mut self, orders: &Receiver<Order>, events: &Sender<Event>) {
        let (mut current, mut known) = (0, Status::Unknown);
        loop {
            let mut due = Instant::now() + PAUSE;
            loop {
                let order = match orders.recv_deadline(due) {
                    Ok(order) => order,
                    Err(error) if error.is_timeout() => break,
                    Err(_) => return,
                };
                match order {
                    Order::Survey { generation, status } => {
                        if contacts(&status) != contacts(&known) {
                            self.ruled_out.clear();
                        }
                        if generation != current {
                            due = Instant::now();
                        }
                        (current, known) = (generation, status);
                    }
                    Order::Meet(launcher) => {
                        self.ports.insert(launcher.port());
                        self.launchers.extend(launcher.resolve().unwrap_or_default());
                    }
                }
            }
            if known == Status::Finished {
                continue;
            }
            self.turn += 1;
            if self.turn.is_multiple_of(RETRY_TURNS) {
                self.ruled_out.clear();
            }
            let mentions =
                self.point.applicants().into_iter().filter(|id| id >> 16 == MENTION >> 16);
            let room = MAX_PORTS.saturating_sub(self.ports.len());
            let new = mentions.map(|id| id as u16).filter(|port| !self.ports.contains(port));
            self.ports.extend(Vec::from_iter(new.take(room)));
            let finding = self.survey(&known);
            if events.send(Event::Surveyed { generation: current, finding }).is_err() {
                return;
            }
        }
    }

    fn survey(&mut self, known: &Status) -> Finding {
        // While all is well one member is enough, and launchers only get to know each other.
        let member = self.in_turn(contacts(known).iter().copied(), 1);
        let launcher = self.in_turn(self.launchers.iter().copied(), 1);
        let guesses = self.guesses(known);
        let answers = self.ask_all(&member, &[&launcher[..], &guesses].concat());
        for (guess, answer) in guesses.iter().zip(&answers[member.len() + launcher.len()..]) {
            // Another job may have the same token, but not the same members.
            let theirs = answer.as_ref().map_or(&[][..], contacts);
            match theirs.iter().any(|contact| contacts(known).contains(contact)) {
                true => self.launchers.insert(*guess),
                false => self.ruled_out.insert(*guess),
            };
        }
        if let Some(finding) = best(&answers[..member.len()], known) {
            return finding;
        }

        let mut launchers = self.in_turn(self.launchers.iter().copied(), LAUNCHERS_A_TURN);
        launchers.extend(self.named);
        let answers = self.ask_all(contacts(known), &launchers);
        let (members, launchers) = answers.split_at(contacts(known).len());
        if answers.iter().any(|answer| matches!(answer, Ok(Status::Finished))) {
            return Finding::Finished;
        }
        if let Some(finding) = best(members, known) {
            return finding;
        }
        // Launchers may know of other members: later ones, or those of a job that started again.
        let hearsay = launchers.iter().flatten().flat_map(contacts).copied();
        let others = BTreeSet::from_iter(hearsay.filter(|it| !contacts(known).contains(it)));
        let is_complete = others.len() <= LAUNCHERS_A_TURN;
        let others = self.ask_all(&self.in_turn(others.iter().copied(), LAUNCHERS_A_TURN), &[]);
        let is_deserted = members.iter().all(is_gone);
        match best(&others, if is_deserted { &Status::Unknown } else { known }) {
            Some(finding) => finding,
            None if *known == Status::Unknown && others.is_empty() => Finding::Unsure,
            None if is_deserted && is_complete && others.iter().all(is_gone) => {
                let is_attended = self.named.and(launchers.last()).is_some_and(Result::is_ok);
                Finding::Deserted { is_attended }
            }
            None => Finding::Unsure,
        }
    }

    fn guesses(&self, known: &Status) -> Vec<SocketAddr> {
        let at_ports = |&member: &SocketAddr| {
            self.ports.iter().map(move |&port| {
                let mut guess = member;
                guess.set_port(port);
                guess
            })
        };
        let all = BTreeSet::from_iter(contacts(known).iter().flat_map(at_ports));
        let is_new = |it: &SocketAddr| !self.launchers.contains(it) && !self.ruled_out.contains(it);
        all.into_iter().filter(is_new).take(LAUNCHERS_A_TURN).collect()
    }

    /// At most `count` of them, and others the next time.
    fn in_turn<T>(&self, all: impl ExactSizeIterator<Item = T> + Clone, count: usize) -> Vec<T> {
        let (count, first) = (count.min(all.len()), (self.turn * count).checked_rem(all.len()));
        all.cycle().skip(first.unwrap_or(0)).take(count).collect()
    }

    /// Asks all at once, and returns the members' answers first.
    fn ask_all(&self, members: &[SocketAddr], launchers: &[SocketAddr]) -> Vec<io::Result<Status>> {
        // Mostly our own port, as the others' have been mentioned by themselves.
        let other = self.ports.iter().nth(random_below(self.ports.len() * 2));
        let mention = MENTION | u64::from(other.copied().unwrap_or(self.point.address().port()));
        let members = members.iter().map(|&address| (address, None));
        let questions = members.chain(launchers.iter().map(|&address| (address, Some(mention))));
        thread::scope(|scope| {
            let threads = Vec::from_iter(questions.map(|(address, mention)| {
                let ask = move || Ok(ask(address, &self.key, mention, ASK_LIMIT)?.status);
                thread::Builder::new().spawn_scoped(scope, ask)
            }));
            let answers =
                threads.into_iter().map(|thread| thread?.join().map_err(|_| ErrorKind::Other)?);
            answers.collect()
        })
    }
}

fn random_below(count: usize) -> usize {
    crate::sys::random().map_or(0, |number| number as usize % count)
}

fn contacts(status: &Status) -> &[SocketAddr] {
    match status {
        Status::Running(directory) => &directory.contacts,
        Status::Unknown | Status::Finished => &[],
    }
}

/// The latest of what members said, unless they are all behind what is `known`.
fn best(answers: &[io::Result<Status>], known: &Status) -> Option<Finding> {
    let mut latest: Option<&Directory> = None;
    for status in answers.iter().flatten() {
        match status {
            Status::Finished => return Some(Finding::Finished),
            Status::Running(it) => {
                latest = latest.into_iter().chain([it]).max_by_key(|it| it.progress)
            }
            Status::Unknown => {}
        }
    }
    let is_behind =
        |it: &&Directory| matches!(known, Status::Running(ours) if it.progress < ours.progress);
    latest.filter(|it| !is_behind(it)).cloned().map(Finding::Alive)
}

/// Whether no member is where this answer came from. Silence proves nothing.
fn is_gone(answer: &io::Result<Status>) -> bool {
    answer.as_ref().map_or_else(is_absent, |status| *status == Status::Unknown)
}
