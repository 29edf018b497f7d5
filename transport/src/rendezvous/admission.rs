//! The leader's account of who has arrived and what is wrong, free of the store.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::attempt::Envelope;
use super::record::{Claim, Entry, Id, Offer, Round, VERSION};
use super::{MAX_RANKS, Member, RendezvousError};
use crate::hints::Hints;
use crate::net::Users;
use crate::sys::beacon::Beacon;

/// Whom the leader admits, among those who have its keys.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub(super) users: Users,
    pub(super) is_one_host: bool,
}

#[derive(Debug)]
struct Admitted {
    id: Id,
    claim: Claim,
    offer: Option<Offer>,
}

#[derive(Debug)]
pub(super) struct Admission {
    /// Rank 0's claim, against which the others are checked.
    leader: Claim,
    /// By rank.
    ranks: Vec<Option<Admitted>>,
    /// Everyone who is to hear of a failure, admitted or not.
    arrivals: HashSet<Id>,
    callers: HashSet<u64>,
    ranks_seen: HashSet<usize>,
    size_votes: HashMap<usize, usize>,
    ignored: usize,
    rules: Rules,
    /// The first admitted rank on each host, and the first with each mark.
    first_on_host: HashMap<String, usize>,
    first_marked: HashMap<String, usize>,
    pub(super) refused: Vec<Id>,
    refusals: Hints,
    /// The first thing that went wrong.
    pub(super) fault: Option<RendezvousError>,
    /// The first follower's timeout to run out, in each round.
    out_of_time: [Option<Duration>; 2],
}

impl Admission {
    pub(super) fn new(id: Id, leader: &Claim, rules: Rules) -> Self {
        let mut admission = Self {
            leader: leader.clone(),
            ranks: (0..leader.size).map(|_| None).collect(),
            arrivals: HashSet::new(),
            callers: HashSet::new(),
            ranks_seen: HashSet::new(),
            size_votes: HashMap::new(),
            ignored: 0,
            rules,
            first_on_host: HashMap::new(),
            first_marked: HashMap::new(),
            refused: Vec::new(),
            refusals: Hints::default(),
            fault: None,
            out_of_time: [None; 2],
        };
        admission.enter(0, id, Entry::Claim(leader.clone()));
        admission
    }

    /// Takes one item of the log, where `None` had the wrong seal.
    pub(super) fn read(&mut self, envelope: Option<Envelope>) {
        let Some((envelope, &id)) = envelope.as_ref().and_then(|e| Some((e, e.ids.first()?)))
        else {
            self.ignored += 1;
            return;
        };
        let &Envelope { version, rank, .. } = envelope;
        if version != VERSION {
            self.arrive(id, rank);
            let fault = RendezvousError::VersionMismatch { leader_version: VERSION, rank, version };
            self.fault.get_or_insert(fault);
            return;
        }
        match Entry::decode(&envelope.body) {
            Ok(entry) => self.enter(rank, id, entry),
            Err(_) => self.ignored += 1,
        }
    }

    pub(super) fn enter(&mut self, rank: usize, id: Id, entry: Entry) {
        let admitted =
            self.ranks.get_mut(rank).and_then(Option::as_mut).filter(|admitted| admitted.id == id);
        match (entry, admitted) {
            (Entry::Claim(claim), None) => self.claim(id, claim),
            (Entry::Offer(offer), Some(admitted)) => admitted.offer = Some(offer),
            (Entry::OutOfTime(round, timeout), Some(_)) => {
                self.out_of_time[round as usize - 1].get_or_insert(timeout);
            }
            (Entry::Failed(reason), Some(admitted)) => {
                let who = admitted.claim.who.clone();
                self.fault.get_or_insert(RendezvousError::RankFailed { who, reason });
            }
            // A claim is repeated after a lost connection, and the rest concern nobody admitted.
            _ => {}
        }
    }

    fn claim(&mut self, id: Id, claim: Claim) {
        // Another rank 0 has lost its attempt to this one, so neither job can go on.
        if let Some(reason) = self.refusal(&claim).filter(|_| claim.who.rank != 0) {
            if self.refused.len() < MAX_RANKS {
                self.refused.push(id);
            }
            return self.refusals.add(format!("{} was turned away: {reason}", claim.who));
        }
        let is_retry = !self.callers.insert(claim.caller);
        if is_retry && self.fault.is_some() {
            // It has had this attempt's error, and now waits for the next attempt.
            return;
        }
        self.arrive(id, claim.who.rank);
        *self.size_votes.entry(claim.size).or_default() += 1;
        match self.conflict(&claim) {
            Some(fault) => _ = self.fault.get_or_insert(fault),
            None => {
                let rank = claim.who.rank;
                self.first_on_host.entry(claim.host_identity.clone()).or_insert(rank);
                for (name, _) in &claim.marks {
                    self.first_marked.entry(name.clone()).or_insert(rank);
                }
                self.ranks[rank] = Some(Admitted { id, claim, offer: None });
            }
        }
    }

    /// Why `claim` is from another job, if it is.
    fn refusal(&self, claim: &Claim) -> Option<String> {
        let claim_of = |rank: Option<&usize>| Some(&self.ranks[*rank?].as_ref()?.claim);
        let is_elsewhere = || {
            claim.host_identity != self.leader.host_identity
                || Beacon::is_elsewhere(claim.beacon).unwrap_or(false)
        };
        if self.rules.is_one_host && is_elsewhere() {
            return Some("the launcher started all ranks on one host, and it has no token".into());
        }
        if self.rules.users == Users::Own
            && let Some(first) = claim_of(self.first_on_host.get(&claim.host_identity))
            && first.user != claim.user
        {
            return Some(format!(
                "it runs as user {}, but rank {} as user {}, and they share no token",
                claim.user, first.who.rank, first.user
            ));
        }
        claim.marks.iter().find_map(|(name, value)| {
            let first = claim_of(self.first_marked.get(name))?;
            let (_, theirs) =
                first.marks.iter().find(|mark| mark.0 == *name && mark.1 != *value)?;
            Some(format!(
                "its {name} is {value:?}, but rank {}'s is {theirs:?}. If they are one job, give \
                 both the same RANKWISE_JOB",
                first.who.rank
            ))
        })
    }

    /// The ranks whose command line is not rank 0's.
    pub(super) fn other_commands(&self) -> Vec<usize> {
        let claims = self.ranks.iter().flatten().map(|admitted| &admitted.claim);
        claims.filter(|it| it.command != self.leader.command).map(|it| it.who.rank).collect()
    }

    fn arrive(&mut self, id: Id, rank: usize) {
        if self.arrivals.len() < 2 * MAX_RANKS {
            self.arrivals.insert(id);
            self.ranks_seen.insert(rank);
        }
    }

    fn conflict(&self, claim: &Claim) -> Option<RendezvousError> {
        use RendezvousError::{BadRank, DuplicateRank, SettingsMismatch, SizeMismatch};

        let (first, second) = (self.leader.who.clone(), claim.who.clone());
        let size = self.leader.size;
        if claim.size != size {
            return Some(SizeMismatch { first, first_size: size, second, second_size: claim.size });
        }
        match self.ranks.get(second.rank) {
            None => Some(BadRank { rank: second.rank, size }),
            Some(Some(admitted)) => {
                Some(DuplicateRank { first: admitted.claim.who.clone(), second })
            }
            Some(None) => (claim.settings != self.leader.settings).then(|| SettingsMismatch {
                first,
                first_settings: self.leader.settings.clone(),
                second,
                second_settings: claim.settings.clone(),
            }),
        }
    }

    /// The ranks that have not done their part of a round.
    pub(super) fn missing(&self, round: Round) -> impl Iterator<Item = usize> {
        let done = move |admitted: &Admitted| round == Round::Claims || admitted.offer.is_some();
        (0..self.ranks.len()).filter(move |&rank| !self.ranks[rank].as_ref().is_some_and(done))
    }

    pub(super) fn out_of_time(&self, round: Round) -> Option<Duration> {
        self.out_of_time[round as usize - 1]
    }

    /// What a timeout means, with the leader's own `hints`.
    pub(super) fn timeout_error(
        &self,
        round: Round,
        timeout: Duration,
        hints: &Hints,
    ) -> RendezvousError {
        let mut own = Vec::new();
        if round == Round::Offers {
            own.push("arrived, but then died or froze".to_owned());
        }
        if self.ignored > 0 {
            let count = self.ignored;
            own.push(format!("records ignored because their token differs: {count}"));
        }
        let ranks = self.missing(round).collect();
        let hint = hints.after(&self.refusals.after(&own.join("; ")));
        RendezvousError::Missing { ranks, size: self.ranks.len(), timeout, hint }
    }

    pub(super) fn arrivals(&self) -> Vec<Id> {
        self.arrivals.iter().copied().collect()
    }

    /// By the size that most ranks believe in: whether enough processes have arrived, and whether
    /// every rank has.
    pub(super) fn attendance(&self) -> (bool, bool) {
        let votes = self.size_votes.iter().map(|(&size, &votes)| (votes, size));
        let size = votes.max().map_or(0, |(_, size)| size);
        (self.arrivals.len() >= size, (0..size).all(|rank| self.ranks_seen.contains(&rank)))
    }

    pub(super) fn members(&self) -> Vec<Member> {
        let mut hosts = HashMap::new();
        let claims = self.ranks.iter().flatten().map(|admitted| &admitted.claim);
        claims
            .map(|claim| {
                let next_host = hosts.len();
                Member {
                    host_name: claim.who.host_name.clone(),
                    host: *hosts.entry(&claim.host_identity).or_insert(next_host),
                    pid: claim.who.pid,
                    user: claim.user,
                    addresses: Vec::new(),
                    attachment: claim.attachment.clone(),
                    beacon: claim.beacon,
                }
            })
            .collect()
    }

    pub(super) fn offers(&self) -> Vec<Offer> {
        self.ranks.iter().flatten().filter_map(|admitted| admitted.offer.clone()).collect()
    }
}
