//! What a rank knows about its whole job, whatever the group, and what it has to say.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_transport::cipher;
use rankwise_transport::mesh::Departure;

use super::lease::Leases;
use super::notice::{Fault, Notice, StackKey};
use crate::Cause;

/// For so many groups a rank remembers that it has answered their census.
const MAX_REMEMBERED: usize = 256;

/// The ranks of the job, as the transport knows them.
pub(crate) trait Roster: Send {
    /// This rank.
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// The number and the name of the host that `rank` is on.
    fn host(&self, rank: usize) -> (usize, &str);
    /// Why `rank` could not be reached, if the last attempt failed.
    fn obstacle(&self, rank: usize) -> Option<String>;
}

/// Names a group on this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    /// The same on all members.
    pub(crate) id: u64,
    /// Tells two groups apart if a program has given them one id.
    pub(super) serial: u64,
}

/// What the driver has to do. Notices come with the id of their group.
#[derive(Debug)]
pub(crate) enum Output {
    Send(usize, u64, Notice),
    Broadcast(u64, Notice),
    /// The verdict on a group that this rank has not closed. It comes once, before the change.
    Failed(Key, Fault),
    /// Whoever waits on the group must look at it again.
    Changed(Key),
    Warning(String),
    /// Pass this id and the rank's stack to [`share_stack`](super::Membership::share_stack).
    StackWanted(u64),
}

/// How far something that takes time has come.
#[derive(Debug)]
pub(crate) enum Poll<T> {
    Ready(T),
    /// Poll again after the next input, and at this time at the latest.
    Pending(Instant),
}

/// How and when a process went out of reach.
#[derive(Debug)]
pub(super) struct Departed {
    pub(super) how: Departure,
    pub(super) at: Instant,
    /// Grows in the order that departures became known.
    pub(super) order: u64,
    /// Whether its host had been silent, so that its last words may be lost.
    pub(super) was_silent: bool,
}

/// The time from when a rank got a group's error until it next called a group that works.
#[derive(Debug)]
struct Halt {
    group: u64,
    fault: Fault,
    since: Instant,
    until: Option<Instant>,
}

pub(super) struct Job {
    pub(super) roster: Box<dyn Roster>,
    pub(super) outputs: VecDeque<Output>,
    pub(super) departures: BTreeMap<usize, Departed>,
    pub(super) leases: Leases,
    pub(super) is_halted: bool,
    /// The latest of each rank.
    halts: BTreeMap<usize, Halt>,
    /// Whom each stalled wait of this rank is for, by the wait's number.
    pub(super) waits: BTreeMap<u64, Vec<usize>>,
    /// The groups whose census this rank has answered.
    answered: VecDeque<u64>,
    last_number: u64,
    /// The latest that ranks have sent.
    pub(super) stacks: VecDeque<(StackKey, Arc<str>)>,
}

pub(super) fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Job {
    pub(super) fn new(roster: Box<dyn Roster>) -> Self {
        let (outputs, departures, leases, is_halted, halts, waits, answered, last_number) =
            Default::default();
        Self {
            roster,
            stacks: VecDeque::new(),
            outputs,
            departures,
            leases,
            is_halted,
            halts,
            waits,
            answered,
            last_number,
        }
    }

    pub(super) fn output(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn note_departure(&mut self, now: Instant, rank: usize, how: Departure) {
        let first =
            Departed { how: how.clone(), at: now, order: self.next_number(), was_silent: false };
        let departed = self.departures.entry(rank).or_insert(first);
        departed.was_silent |= how == Departure::Silent;
        departed.how = how;
        self.leases.grant(rank, Duration::ZERO, now);
    }

    /// Names a connection whose bytes were altered, by what it is and by its two ends.
    pub(super) fn blame_tampering(&self, connection: &str, from: usize, to: usize) -> Fault {
        let [sender, receiver] = [from, to].map(|rank| self.roster.host(rank).1);
        let account = format!(
            "the {connection} from rank {from} on {sender} to rank {to} on {receiver} was tampered \
             with: {}",
            cipher::Error::Tampered
        );
        Fault::new(Cause::Tampered, vec![from, to], account)
    }

    /// True the first time that it is asked about a group.
    pub(super) fn is_first_census(&mut self, group: u64) -> bool {
        let first = !self.answered.contains(&group);
        if first {
            push_bounded(&mut self.answered, group, MAX_REMEMBERED);
        }
        first
    }

    /// Whom this rank is waiting for, in any group.
    pub(super) fn awaits(&self) -> Vec<usize> {
        BTreeSet::from_iter(self.waits.values().flatten().copied()).into_iter().collect()
    }

    /// Tells the job that this rank has halted for a fault of `group`, or with `None` has resumed.
    pub(super) fn set_halt(&mut self, now: Instant, group: u64, fault: Option<Fault>) {
        if std::mem::replace(&mut self.is_halted, fault.is_some()) != fault.is_some() {
            self.output(Output::Broadcast(group, Notice::Halt(fault.clone())));
            self.note_halt(now, self.roster.rank(), group, fault);
        }
    }

    pub(super) fn note_halt(
        &mut self,
        now: Instant,
        rank: usize,
        group: u64,
        fault: Option<Fault>,
    ) {
        match fault {
            Some(fault) => {
                self.halts.insert(rank, Halt { group, fault, since: now, until: None });
            }
            None => _ = self.halts.entry(rank).and_modify(|halt| halt.until = Some(now)),
        }
    }

    /// The failure of another of its groups for which `rank` was halted during `period`.
    pub(super) fn excuse_of(
        &self,
        rank: usize,
        except_group: u64,
        period: &RangeInclusive<Instant>,
    ) -> Option<&Fault> {
        let Halt { group, fault, since, until } = self.halts.get(&rank)?;
        let overlaps = since <= period.end() && until.is_none_or(|until| until >= *period.start());
        (overlaps && *group != except_group).then_some(fault)
    }
}
