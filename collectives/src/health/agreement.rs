//! How the survivors of a failed group agree on who is left: one decision by Paxos.
//!
//! Every member's control thread is an acceptor, and every rank that calls `shrink` a proposer. A
//! quorum is a strict majority of the members that are not proven gone.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use rankwise_transport::mesh::Departure;

use super::notice::{Notice, Vote};
use super::{Health, State};
use crate::{ArgumentError, Cause, Error};

/// How long a proposer waits for a quorum, and how long it leaves the turn to each lower rank.
const PHASE: Duration = Duration::from_millis(500);
const MAX_ROUNDS: u32 = 10;

#[derive(Debug, Default)]
pub(super) struct Agreement {
    volunteers: BTreeSet<usize>,
    /// Members that went silent. If one is later seen to die it may have gone on without us first,
    /// behind a partition, so its death does not lower the quorum.
    once_silent: BTreeSet<usize>,
    promised: u64,
    accepted: (u64, Vec<usize>),
    decided: Option<Vec<usize>>,
    /// Whether this rank has acted on the decision, which makes one group only.
    used: bool,
    /// How often this rank has aborted the group. Each ends a shrink's wait for more members.
    aborts: u64,
    /// This rank's latest ballot, and the answers to it.
    ballot: u64,
    promises: HashMap<usize, (u64, Vec<usize>)>,
    accepts: BTreeSet<usize>,
}

impl Agreement {
    /// Files a vote and returns the answer to it, if any.
    fn take(&mut self, origin: usize, vote: Vote) -> Option<Vote> {
        if let Some(survivors) = self.decided.clone() {
            let asks =
                matches!(vote, Vote::Volunteer | Vote::Prepare { .. } | Vote::Propose { .. });
            return asks.then_some(Vote::Decided { survivors });
        }
        match vote {
            Vote::Volunteer => drop(self.volunteers.insert(origin)),
            Vote::Prepare { ballot } if ballot > self.promised => {
                self.promised = ballot;
                let (accepted, survivors) = self.accepted.clone();
                return Some(Vote::Promise { ballot, accepted, survivors });
            }
            Vote::Propose { ballot, survivors } if ballot >= self.promised => {
                (self.promised, self.accepted) = (ballot, (ballot, survivors));
                return Some(Vote::Accept { ballot });
            }
            Vote::Promise { ballot, accepted, survivors } if ballot == self.ballot => {
                self.promises.insert(origin, (accepted, survivors));
            }
            Vote::Accept { ballot } if ballot == self.ballot => drop(self.accepts.insert(origin)),
            Vote::Decided { survivors } => self.decided = Some(survivors),
            _ => {}
        }
        None
    }
}

impl State {
    fn is_gone(&self, rank: usize) -> bool {
        let proven = |(departed, how, _): &(usize, Departure, Instant)| {
            *departed == rank && matches!(how, Departure::Died | Departure::Goodbye)
        };
        self.leavers.contains_key(&rank) || self.departures.iter().any(proven)
    }

    fn volunteers(&self) -> impl Iterator<Item = usize> {
        self.agreement.volunteers.iter().copied().filter(|&rank| !self.is_gone(rank))
    }
}

impl Health {
    pub(super) fn take_vote(&self, origin: usize, vote: Vote) {
        match self.update(|state| state.agreement.take(origin, vote)) {
            Some(answer) if origin == self.rank() => self.take_vote(origin, answer),
            Some(answer) => self.send(origin, &Notice::Vote(answer)),
            None => {}
        }
    }

    fn announce(&self, vote: Vote) {
        self.broadcast(&Notice::Vote(vote.clone()));
        self.take_vote(self.rank(), vote);
    }

    /// How many members may be alive, or may have gone on elsewhere.
    fn possible(&self, state: &State) -> usize {
        let may_go_on =
            |rank: &&usize| !state.is_gone(**rank) || state.agreement.once_silent.contains(rank);
        self.members.iter().filter(may_go_on).count()
    }

    fn is_quorum(&self, state: &State, ranks: impl Iterator<Item = usize>) -> bool {
        2 * ranks.filter(|&rank| !state.is_gone(rank)).count() > self.possible(state)
    }

    pub(crate) fn interrupt_shrink(&self) {
        self.update(|state| state.agreement.aborts += 1);
    }

    /// Agrees with the other survivors of this failed group on their world ranks, in group order.
    /// Waits up to `patience` for members that may still come.
    pub(crate) fn agree_on_survivors(&self, patience: Duration) -> Result<Vec<usize>, Error> {
        let aborts = self.update(|state| {
            let silent = state.fault.iter().filter(|fault| fault.cause == Cause::Unresponsive);
            state.agreement.once_silent.extend(silent.flat_map(|fault| &fault.ranks));
            let cut_off = state.departures.iter().filter(|(_, how, _)| *how == Departure::Silent);
            state.agreement.once_silent.extend(cut_off.map(|(rank, ..)| *rank));
            state.agreement.aborts
        });
        let is_aborted = |state: &State| state.agreement.aborts != aborts;
        self.announce(Vote::Volunteer);
        drop(self.wait_for(patience, |state| {
            let Agreement { volunteers, once_silent, decided, .. } = &state.agreement;
            let is_settled = |rank| {
                volunteers.contains(rank)
                    || once_silent.contains(rank)
                    || state.is_gone(*rank)
                    || state.has_departed(*rank)
            };
            decided.is_some()
                || is_aborted(state)
                || self.members.iter().all(is_settled) && self.is_quorum(state, state.volunteers())
        }));
        let is_decided = |state: &State| state.agreement.decided.is_some();
        if Some(self.state()).is_some_and(|state| is_aborted(&state) && !is_decided(&state)) {
            return Err(self.error(None));
        }
        for _ in 0..MAX_ROUNDS {
            let turn =
                self.state().volunteers().take_while(|&rank| rank != self.rank()).take(8).count();
            let state = self.wait_for(PHASE * turn as u32, is_decided);
            if is_decided(&state) || !self.is_quorum(&state, state.volunteers()) {
                break;
            }
            drop(state);
            self.propose();
        }

        let mut state = self.state();
        let Some(survivors) = state.agreement.decided.clone() else {
            let present: Vec<usize> = state.volunteers().collect();
            let absent = self
                .members
                .iter()
                .filter(|rank| !present.contains(rank) && !state.is_gone(**rank));
            let absent: Vec<usize> = absent.copied().collect();
            state.agreement.once_silent.extend(absent);
            return Err(Error::NoMajority { present, possible: self.possible(&state) });
        };
        drop(state);
        // Everyone repeats it, so that nobody hears of this rank's leaving before the decision.
        self.announce(Vote::Decided { survivors: survivors.clone() });
        if !survivors.contains(&self.rank()) {
            Err(Error::Excluded { survivors })
        } else if std::mem::replace(&mut self.state().agreement.used, true) {
            Err(ArgumentError::AlreadyShrunk.into())
        } else {
            Ok(survivors)
        }
    }

    /// Runs one ballot.
    fn propose(&self) {
        let ballot = self.update(|State { agreement, .. }| {
            agreement.ballot = ((agreement.promised >> 32) + 1) << 32 | self.rank() as u64;
            agreement.promises.clear();
            agreement.accepts.clear();
            agreement.ballot
        });
        self.announce(Vote::Prepare { ballot });
        let is_promised =
            |state: &State| self.is_quorum(state, state.agreement.promises.keys().copied());
        let state =
            self.wait_for(PHASE, |state| state.agreement.decided.is_some() || is_promised(state));
        if !is_promised(&state) {
            return;
        }
        let survivors = match state.agreement.promises.values().max() {
            Some((accepted, survivors)) if *accepted > 0 => survivors.clone(),
            _ => {
                let volunteers: BTreeSet<usize> = state.volunteers().collect();
                self.members.iter().copied().filter(|rank| volunteers.contains(rank)).collect()
            }
        };
        drop(state);
        self.announce(Vote::Propose { ballot, survivors: survivors.clone() });
        let is_accepted =
            |state: &State| self.is_quorum(state, state.agreement.accepts.iter().copied());
        if is_accepted(
            &self.wait_for(PHASE, |state| state.agreement.decided.is_some() || is_accepted(state)),
        ) {
            self.take_vote(self.rank(), Vote::Decided { survivors });
        }
    }
}
