//! What a rank knows about its whole job, and the router of notices to its groups.

use std::collections::{HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rankwise_transport::mesh::{Control, Departure, Observer};

use super::Health;
use super::lease::Leases;
use super::notice::{Fault, Notice, Status};
use crate::lock;

/// How many notices are kept for groups that this rank may be about to join.
const MAX_EARLY: usize = 1024;
const MAX_REMEMBERED: usize = 256;

/// The time from when a rank got a group's error until it next called a group that works.
#[derive(Debug)]
struct Halt {
    group: u64,
    fault: Fault,
    since: Instant,
    until: Option<Instant>,
}

#[derive(Debug, Default)]
struct Known {
    groups: HashMap<u64, Weak<Health>>,
    early: VecDeque<(u64, usize, Notice)>,
    departures: Vec<(usize, Departure)>,
    /// The groups whose census this rank has answered.
    answered: VecDeque<u64>,
    /// The latest of each rank.
    halts: HashMap<usize, Halt>,
    waits: HashMap<u64, Vec<usize>>,
    next_wait: u64,
    leases: Leases,
}

#[derive(Debug, Default)]
pub(crate) struct Registry {
    known: Mutex<Known>,
    /// Whether this rank is halted.
    is_halted: AtomicBool,
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Registry {
    pub(super) fn add(&self, health: &Arc<Health>) {
        // Held throughout, so that no later notice overtakes these. None of them needs an answer.
        let mut known = lock(&self.known);
        known.groups.insert(health.id, Arc::downgrade(health));
        for (_, origin, notice) in known.early.iter().filter(|(group, ..)| *group == health.id) {
            health.take_notice(*origin, notice.clone());
        }
        known.departures.iter().for_each(|(rank, how)| health.take_departure(*rank, how.clone()));
    }

    pub(super) fn remove(&self, group: u64) {
        lock(&self.known).groups.remove(&group);
    }

    pub(super) fn groups(&self) -> Vec<Arc<Health>> {
        // Dropping a group locks the registry.
        let groups: Vec<Weak<Health>> = lock(&self.known).groups.values().cloned().collect();
        groups.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn grant_lease(&self, rank: usize, length: Duration) {
        lock(&self.known).leases.grant(rank, length, Instant::now());
    }

    pub(super) fn is_lease_news(&self, rank: usize, length: Duration) -> bool {
        lock(&self.known).leases.is_news(rank, length, Instant::now())
    }

    pub(super) fn paused_time(&self) -> Duration {
        lock(&self.known).leases.paused_time(Instant::now())
    }

    pub(super) fn has_departed(&self, rank: usize) -> bool {
        lock(&self.known).departures.iter().any(|(departed, _)| *departed == rank)
    }

    /// True the first time that it is asked about a group.
    pub(super) fn is_first_census(&self, group: u64) -> bool {
        let mut known = lock(&self.known);
        let first = !known.answered.contains(&group);
        if first {
            push_bounded(&mut known.answered, group, MAX_REMEMBERED);
        }
        first
    }

    /// Notes whom a stalled wait is for, and returns the wait's number.
    pub(super) fn note_wait(&self, wait: Option<u64>, awaits: Vec<usize>) -> u64 {
        let mut known = lock(&self.known);
        known.next_wait += 1;
        let wait = wait.unwrap_or(known.next_wait);
        known.waits.insert(wait, awaits);
        wait
    }

    pub(super) fn end_wait(&self, wait: u64) {
        lock(&self.known).waits.remove(&wait);
    }

    pub(super) fn awaits(&self) -> Vec<usize> {
        let mut ranks: Vec<usize> = lock(&self.known).waits.values().flatten().copied().collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    #[inline]
    pub(super) fn is_halted(&self) -> bool {
        self.is_halted.load(Ordering::Relaxed)
    }

    /// Tells the job that this rank has halted for a fault of `group`, or with `None` has resumed.
    pub(super) fn set_halt(&self, control: &Control, group: u64, fault: Option<Fault>) {
        // Held throughout, so that the others hear of changes in their order.
        let mut known = lock(&self.known);
        if self.is_halted.swap(fault.is_some(), Ordering::Relaxed) != fault.is_some() {
            control.broadcast(Notice::Halt(fault.clone()).encode(group));
            known.note_halt(control.rank(), group, fault);
        }
    }

    /// The failure of another of its groups for which `rank` was halted during `period`.
    pub(super) fn excuse_of(
        &self,
        rank: usize,
        except_group: u64,
        period: &RangeInclusive<Instant>,
    ) -> Option<Fault> {
        let known = lock(&self.known);
        let Halt { group, fault, since, until } = known.halts.get(&rank)?;
        let overlaps = since <= period.end() && until.is_none_or(|until| until >= *period.start());
        (overlaps && *group != except_group).then(|| fault.clone())
    }
}

impl Known {
    fn note_halt(&mut self, rank: usize, group: u64, fault: Option<Fault>) {
        let now = Instant::now();
        match fault {
            Some(fault) => {
                drop(self.halts.insert(rank, Halt { group, fault, since: now, until: None }))
            }
            None => drop(self.halts.entry(rank).and_modify(|halt| halt.until = Some(now))),
        }
    }
}

impl Observer for Registry {
    fn message(&self, control: &Control, origin: usize, bytes: &[u8]) {
        let Some((group, notice)) = Notice::decode(bytes, control.members().len()) else {
            return log::warn!("rank {origin} sent a malformed notice");
        };
        match &notice {
            Notice::Halt(fault) => {
                return lock(&self.known).note_halt(origin, group, fault.clone());
            }
            Notice::Pause { millis } => {
                return self.grant_lease(origin, Duration::from_millis(*millis));
            }
            _ => {}
        }
        let health = {
            let mut known = lock(&self.known);
            let health = known.groups.get(&group).and_then(Weak::upgrade);
            let lasting = matches!(
                notice,
                Notice::Failed(_) | Notice::Leaving { .. } | Notice::Vote(_) | Notice::Claim(_)
            );
            if health.is_none() && lasting {
                return push_bounded(&mut known.early, (group, origin, notice), MAX_EARLY);
            }
            health
        };
        match (health, notice) {
            (Some(health), Notice::Probe { focus }) => health.answer_probe(origin, focus),
            (Some(health), Notice::Census { focus, status }) => {
                health.take_notice(origin, Notice::Census { focus, status });
                health.join_census(focus);
            }
            (Some(health), notice) => health.take_notice(origin, notice),
            // Outsiders answer too, since a member may be late because it waits for one of them.
            (None, Notice::Census { focus, .. }) if self.is_first_census(group) => {
                let status = Status { awaits: self.awaits(), ..Status::default() };
                control.broadcast(Notice::Census { focus, status }.encode(group));
            }
            (None, _) => {}
        }
    }

    fn departure(&self, rank: usize, how: Departure) {
        let groups: Vec<Weak<Health>> = {
            let mut known = lock(&self.known);
            known.departures.push((rank, how.clone()));
            known.leases.grant(rank, Duration::ZERO, Instant::now());
            known.groups.values().cloned().collect()
        };
        groups
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|health| health.take_departure(rank, how.clone()));
    }

    fn comeback(&self, rank: usize) {
        lock(&self.known).departures.retain(|(departed, _)| *departed != rank);
        self.groups().iter().for_each(|health| health.take_comeback(rank));
    }
}
