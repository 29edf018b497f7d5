//! What a rank knows about its whole job, and the router of notices to its groups.

use std::collections::{HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rankwise_transport::mesh::{Control, Departure, Observer};

use super::Health;
use super::lease::Leases;
use super::notice::{Fault, Notice, Status, Vote};
use crate::lock;

/// How many notices are kept for groups that this rank may be about to join.
const MAX_EARLY: usize = 1024;
const MAX_REMEMBERED: usize = 256;
/// For this long, what a rank does after its group has failed is put down to that failure.
const AFTERMATH: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Setback {
    group: u64,
    fault: Fault,
    members: Vec<usize>,
    at: Instant,
}

#[derive(Debug, Default)]
struct Known {
    groups: HashMap<u64, Weak<Health>>,
    early: VecDeque<(u64, usize, Notice)>,
    departures: Vec<(usize, Departure)>,
    /// The groups whose census this rank has answered.
    answered: VecDeque<u64>,
    setbacks: VecDeque<Setback>,
    waits: HashMap<u64, Vec<usize>>,
    next_wait: u64,
    leases: Leases,
}

#[derive(Debug, Default)]
pub(crate) struct Registry(Mutex<Known>);

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Registry {
    pub(super) fn add(&self, health: &Arc<Health>) {
        // Held throughout, so that no later notice overtakes these. None of them needs an answer.
        let mut known = lock(&self.0);
        known.groups.insert(health.id, Arc::downgrade(health));
        for (_, origin, notice) in known.early.iter().filter(|(group, ..)| *group == health.id) {
            health.take_notice(*origin, notice.clone());
        }
        known.departures.iter().for_each(|(rank, how)| health.take_departure(*rank, how.clone()));
    }

    pub(super) fn remove(&self, group: u64) {
        lock(&self.0).groups.remove(&group);
    }

    pub(super) fn groups(&self) -> Vec<Arc<Health>> {
        // Dropping a group locks the registry.
        let groups: Vec<Weak<Health>> = lock(&self.0).groups.values().cloned().collect();
        groups.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn grant_lease(&self, rank: usize, length: Duration) {
        lock(&self.0).leases.grant(rank, length, Instant::now());
    }

    pub(super) fn is_lease_news(&self, rank: usize, length: Duration) -> bool {
        lock(&self.0).leases.is_news(rank, length, Instant::now())
    }

    pub(super) fn paused_time(&self) -> Duration {
        lock(&self.0).leases.paused_time(Instant::now())
    }

    pub(super) fn has_departed(&self, rank: usize) -> bool {
        lock(&self.0).departures.iter().any(|(departed, _)| *departed == rank)
    }

    /// True the first time that it is asked about a group.
    pub(super) fn is_first_census(&self, group: u64) -> bool {
        let mut known = lock(&self.0);
        let first = !known.answered.contains(&group);
        if first {
            push_bounded(&mut known.answered, group, MAX_REMEMBERED);
        }
        first
    }

    /// Notes whom a stalled wait is for, and returns the wait's number.
    pub(super) fn note_wait(&self, wait: Option<u64>, awaits: Vec<usize>) -> u64 {
        let mut known = lock(&self.0);
        known.next_wait += 1;
        let wait = wait.unwrap_or(known.next_wait);
        known.waits.insert(wait, awaits);
        wait
    }

    pub(super) fn end_wait(&self, wait: u64) {
        lock(&self.0).waits.remove(&wait);
    }

    pub(super) fn awaits(&self) -> Vec<usize> {
        let mut ranks: Vec<usize> = lock(&self.0).waits.values().flatten().copied().collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    pub(super) fn note_setback(&self, group: u64, fault: &Fault, members: &[usize]) {
        let setback =
            Setback { group, fault: fault.clone(), members: members.to_vec(), at: Instant::now() };
        push_bounded(&mut lock(&self.0).setbacks, setback, MAX_REMEMBERED);
    }

    /// The survivors have dealt with everything that went before.
    pub(super) fn note_recovery(&self) {
        lock(&self.0).setbacks.clear();
    }

    /// The failure of another of its groups that may be why `rank` stopped during `period`.
    pub(super) fn setback_of(
        &self,
        rank: usize,
        except_group: u64,
        period: &RangeInclusive<Instant>,
    ) -> Option<Fault> {
        let is_recent =
            |it: &&Setback| it.at <= *period.end() && it.at + AFTERMATH >= *period.start();
        let known = lock(&self.0);
        let mut recent = known.setbacks.iter().filter(is_recent);
        let setback = recent.find(|it| it.group != except_group && it.members.contains(&rank));
        setback.map(|setback| setback.fault.clone())
    }
}

impl Observer for Registry {
    fn message(&self, control: &Control, origin: usize, bytes: &[u8]) {
        let Some((group, notice)) = Notice::decode(bytes, control.members().len()) else {
            return log::warn!("rank {origin} sent a malformed notice");
        };
        match &notice {
            Notice::Failed { fault, members } => self.note_setback(group, fault, members),
            Notice::Vote(Vote::Decided { .. }) => self.note_recovery(),
            Notice::Pause { millis } => {
                return self.grant_lease(origin, Duration::from_millis(*millis));
            }
            _ => {}
        }
        let health = {
            let mut known = lock(&self.0);
            let health = known.groups.get(&group).and_then(Weak::upgrade);
            let lasting = matches!(
                notice,
                Notice::Failed { .. } | Notice::Leaving { .. } | Notice::Vote(_) | Notice::Claim(_)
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
            let mut known = lock(&self.0);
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
        lock(&self.0).departures.retain(|(departed, _)| *departed != rank);
        self.groups().iter().for_each(|health| health.take_comeback(rank));
    }
}
