//! Which hosts still answer, as the whole job sees it. Free of I/O.
//!
//! A host's *incarnation* is a number that only grows, and is flooded. A rank that has lost the host
//! makes it odd. A rank that is on the host, or has a tripwire to it, makes it even again. So a host
//! is given up only if nobody hears from it, and is taken back when somebody does.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

/// The other ranks have this many steps to vouch for a host. Each starts when the last is seen to
/// have ended, so a stop of this process uses up one at most, however long it is.
const SUSPICION_STEPS: u32 = 8;
const STEP: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Presence {
    own_host: usize,
    /// By rank.
    hosts: Vec<usize>,
    /// The rest are by host.
    tripwires: HashMap<usize, usize>,
    incarnations: HashMap<usize, u64>,
    /// How many steps are left, and when the first of them ends.
    suspicions: HashMap<usize, (u32, Instant)>,
    silent: HashSet<usize>,
    /// Hosts and their incarnations, to be flooded.
    pub(super) news: Vec<(usize, u64)>,
    /// Ranks, and whether they have fallen silent or come back.
    pub(super) changes: Vec<(usize, bool)>,
}

impl Presence {
    pub(super) fn new(rank: usize, hosts: Vec<usize>) -> Self {
        let (tripwires, incarnations, suspicions, silent, news, changes) = Default::default();
        Self {
            own_host: hosts[rank],
            hosts,
            tripwires,
            incarnations,
            suspicions,
            silent,
            news,
            changes,
        }
    }

    pub(super) fn is_silent(&self, rank: usize) -> bool {
        self.silent.contains(&self.hosts[rank])
    }

    pub(super) fn is_suspected(&self, rank: usize) -> bool {
        self.incarnation(self.hosts[rank]) % 2 == 1
    }

    /// The hosts that have ever been suspected.
    pub(super) fn incarnations(&self) -> impl Iterator<Item = (usize, u64)> {
        self.incarnations.iter().map(|(&host, &incarnation)| (host, incarnation))
    }

    fn incarnation(&self, host: usize) -> u64 {
        self.incarnations.get(&host).copied().unwrap_or(0)
    }

    fn can_refute(&self, host: usize) -> bool {
        host == self.own_host || self.tripwires.get(&host).is_some_and(|&count| count > 0)
    }

    pub(super) fn gain_tripwire(&mut self, peer: usize) {
        let host = self.hosts[peer];
        *self.tripwires.entry(host).or_default() += 1;
        if self.incarnation(host) % 2 == 1 {
            self.refute(host, self.incarnation(host));
        }
    }

    pub(super) fn lose_tripwire(&mut self, peer: usize) {
        self.tripwires.entry(self.hosts[peer]).and_modify(|count| *count -= 1);
    }

    pub(super) fn suspect(&mut self, peer: usize, now: Instant) {
        let host = self.hosts[peer];
        if !self.can_refute(host) {
            self.hear(host, self.incarnation(host) | 1, now);
        }
    }

    pub(super) fn hear(&mut self, host: usize, incarnation: u64, now: Instant) {
        if incarnation <= self.incarnation(host) {
            return;
        }
        if incarnation.is_multiple_of(2) || self.can_refute(host) {
            return self.refute(host, incarnation);
        }
        self.publish(host, incarnation);
        self.suspicions.entry(host).or_insert((SUSPICION_STEPS, now + STEP));
    }

    fn refute(&mut self, host: usize, incarnation: u64) {
        self.publish(host, incarnation.saturating_add(incarnation % 2));
        self.suspicions.remove(&host);
        if self.silent.remove(&host) {
            self.change(host, false);
        }
    }

    fn publish(&mut self, host: usize, incarnation: u64) {
        self.incarnations.insert(host, incarnation);
        self.news.push((host, incarnation));
    }

    /// Ends the steps that are due, and returns when the next is.
    pub(super) fn tick(&mut self, now: Instant) -> Option<Instant> {
        for (steps, due) in self.suspicions.values_mut().filter(|(_, due)| *due <= now) {
            (*steps, *due) = (*steps - 1, now + STEP);
        }
        let ended =
            self.suspicions.iter().filter(|(_, (steps, _))| *steps == 0).map(|(&host, _)| host);
        for host in Vec::from_iter(ended) {
            self.suspicions.remove(&host);
            if self.silent.insert(host) {
                self.change(host, true);
            }
        }
        self.suspicions.values().map(|&(_, due)| due).min()
    }

    fn change(&mut self, host: usize, is_silent: bool) {
        let ranks = (0..self.hosts.len()).filter(|&rank| self.hosts[rank] == host);
        self.changes.extend(ranks.map(|rank| (rank, is_silent)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets the ranks hear each other out, and returns what has changed for each.
    fn confer(ranks: &mut [Presence; 2]) -> [Vec<(usize, bool)>; 2] {
        let now = Instant::now();
        while let Some((host, incarnation)) = ranks.iter_mut().find_map(|rank| rank.news.pop()) {
            ranks.iter_mut().for_each(|rank| rank.hear(host, incarnation, now));
        }
        ranks.each_mut().map(|rank| {
            let last = std::iter::successors(Some(now), |&due| rank.tick(due)).last();
            assert!(last <= Some(now + STEP * SUSPICION_STEPS));
            std::mem::take(&mut rank.changes)
        })
    }

    #[test]
    fn a_host_is_silent_only_while_nobody_hears_from_it() {
        let mut ranks = [0, 1].map(|rank| Presence::new(rank, vec![0, 1, 2, 2]));
        ranks[1].gain_tripwire(3);
        ranks[0].suspect(2, Instant::now());
        assert_eq!(confer(&mut ranks), [[], []]);

        ranks[1].lose_tripwire(3);
        ranks[1].suspect(3, Instant::now());
        assert_eq!(confer(&mut ranks), [[(2, true), (3, true)]; 2]);
        ranks[0].suspect(2, Instant::now());
        assert_eq!(confer(&mut ranks), [[], []]);

        ranks[0].gain_tripwire(2);
        assert_eq!(confer(&mut ranks), [[(2, false), (3, false)]; 2]);
    }

    #[test]
    fn a_rank_that_was_stopped_during_a_suspicion_still_waits_for_the_answer() {
        let (mut rank, now) = (Presence::new(0, vec![0, 1]), Instant::now());
        rank.hear(1, 1, now);
        let resumed = now + Duration::from_secs(3600);
        assert_eq!([rank.tick(resumed), rank.tick(resumed)], [Some(resumed + STEP); 2]);
        rank.hear(1, 2, resumed);
        assert_eq!((rank.tick(resumed + STEP), rank.changes), (None, Vec::new()));
    }

    #[test]
    fn a_host_that_hears_itself_suspected_denies_it() {
        let mut ranks = [0, 1].map(|rank| Presence::new(rank, vec![0, 1]));
        ranks[0].suspect(1, Instant::now());
        assert_eq!(confer(&mut ranks), [[], []]);
    }
}
