//! Which hosts still answer, as the whole job sees it. Free of I/O.
//!
//! A host's *standing* is a number that only grows, and is flooded. A rank that has lost the host
//! makes it odd. A rank that is on the host, or has a tripwire to it, makes it even again. So a host
//! is given up only if nobody hears from it, and is taken back when somebody does.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

/// The other ranks have this many steps to vouch for a host. Each starts when the last is seen to
/// have ended, so a stop of this process uses up one at most, however long it is.
const HEARING_STEPS: u32 = 8;
const STEP: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Presence {
    own_host: usize,
    /// By rank.
    hosts: Vec<usize>,
    /// The rest are by host.
    tripwires: HashMap<usize, usize>,
    standings: HashMap<usize, u64>,
    /// How many steps are left, and when the first of them ends.
    hearings: HashMap<usize, (u32, Instant)>,
    silent: HashSet<usize>,
    /// Hosts and their standings, to be flooded.
    pub(super) news: Vec<(usize, u64)>,
    /// Ranks, and whether they have fallen silent or come back.
    pub(super) changes: Vec<(usize, bool)>,
}

impl Presence {
    pub(super) fn new(rank: usize, hosts: Vec<usize>) -> Self {
        let (tripwires, standings, hearings, silent, news, changes) = Default::default();
        Self { own_host: hosts[rank], hosts, tripwires, standings, hearings, silent, news, changes }
    }

    pub(super) fn is_silent(&self, rank: usize) -> bool {
        self.silent.contains(&self.hosts[rank])
    }

    pub(super) fn is_accused(&self, rank: usize) -> bool {
        self.standing(self.hosts[rank]) % 2 == 1
    }

    /// The hosts that have ever been accused.
    pub(super) fn standings(&self) -> impl Iterator<Item = (usize, u64)> {
        self.standings.iter().map(|(&host, &standing)| (host, standing))
    }

    fn standing(&self, host: usize) -> u64 {
        self.standings.get(&host).copied().unwrap_or(0)
    }

    fn can_vouch(&self, host: usize) -> bool {
        host == self.own_host || self.tripwires.get(&host).is_some_and(|&count| count > 0)
    }

    pub(super) fn gain_tripwire(&mut self, peer: usize) {
        let host = self.hosts[peer];
        *self.tripwires.entry(host).or_default() += 1;
        if self.standing(host) % 2 == 1 {
            self.vouch(host, self.standing(host));
        }
    }

    pub(super) fn lose_tripwire(&mut self, peer: usize) {
        self.tripwires.entry(self.hosts[peer]).and_modify(|count| *count -= 1);
    }

    pub(super) fn accuse(&mut self, peer: usize, now: Instant) {
        let host = self.hosts[peer];
        if !self.can_vouch(host) {
            self.hear(host, self.standing(host) | 1, now);
        }
    }

    pub(super) fn hear(&mut self, host: usize, standing: u64, now: Instant) {
        if standing <= self.standing(host) {
            return;
        }
        if standing.is_multiple_of(2) || self.can_vouch(host) {
            return self.vouch(host, standing);
        }
        self.publish(host, standing);
        self.hearings.entry(host).or_insert((HEARING_STEPS, now + STEP));
    }

    fn vouch(&mut self, host: usize, standing: u64) {
        self.publish(host, standing.saturating_add(standing % 2));
        self.hearings.remove(&host);
        if self.silent.remove(&host) {
            self.change(host, false);
        }
    }

    fn publish(&mut self, host: usize, standing: u64) {
        self.standings.insert(host, standing);
        self.news.push((host, standing));
    }

    /// Ends the steps that are due, and returns when the next is.
    pub(super) fn tick(&mut self, now: Instant) -> Option<Instant> {
        for (steps, due) in self.hearings.values_mut().filter(|(_, due)| *due <= now) {
            (*steps, *due) = (*steps - 1, now + STEP);
        }
        let ended =
            self.hearings.iter().filter(|(_, (steps, _))| *steps == 0).map(|(&host, _)| host);
        for host in Vec::from_iter(ended) {
            self.hearings.remove(&host);
            if self.silent.insert(host) {
                self.change(host, true);
            }
        }
        self.hearings.values().map(|&(_, due)| due).min()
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
        while let Some((host, standing)) = ranks.iter_mut().find_map(|rank| rank.news.pop()) {
            ranks.iter_mut().for_each(|rank| rank.hear(host, standing, now));
        }
        ranks.each_mut().map(|rank| {
            let last = std::iter::successors(Some(now), |&due| rank.tick(due)).last();
            assert!(last <= Some(now + STEP * HEARING_STEPS));
            std::mem::take(&mut rank.changes)
        })
    }

    #[test]
    fn a_host_is_silent_only_while_nobody_hears_from_it() {
        let mut ranks = [0, 1].map(|rank| Presence::new(rank, vec![0, 1, 2, 2]));
        ranks[1].gain_tripwire(3);
        ranks[0].accuse(2, Instant::now());
        assert_eq!(confer(&mut ranks), [[], []]);

        ranks[1].lose_tripwire(3);
        ranks[1].accuse(3, Instant::now());
        assert_eq!(confer(&mut ranks), [[(2, true), (3, true)]; 2]);
        ranks[0].accuse(2, Instant::now());
        assert_eq!(confer(&mut ranks), [[], []]);

        ranks[0].gain_tripwire(2);
        assert_eq!(confer(&mut ranks), [[(2, false), (3, false)]; 2]);
    }

    #[test]
    fn a_rank_that_was_stopped_during_a_hearing_still_waits_for_the_answer() {
        let (mut rank, now) = (Presence::new(0, vec![0, 1]), Instant::now());
        rank.hear(1, 1, now);
        let resumed = now + Duration::from_secs(3600);
        assert_eq!([rank.tick(resumed), rank.tick(resumed)], [Some(resumed + STEP); 2]);
        rank.hear(1, 2, resumed);
        assert_eq!((rank.tick(resumed + STEP), rank.changes), (None, Vec::new()));
    }

    #[test]
    fn a_host_that_hears_itself_accused_denies_it() {
        let mut ranks = [0, 1].map(|rank| Presence::new(rank, vec![0, 1]));
        ranks[0].accuse(1, Instant::now());
        assert_eq!(confer(&mut ranks), [[], []]);
    }
}
