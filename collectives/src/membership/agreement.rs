//! One rank's part in one decision by Paxos, on who is in the next group: the acceptor, and the
//! tally of its own ballot. `shrink` has the proposer and the quorum.

use std::collections::BTreeSet;

use super::notice::{Decision, Vote};

#[derive(Debug, Default)]
pub(super) struct Agreement {
    /// The members that have asked to go on.
    pub(super) volunteers: BTreeSet<usize>,
    /// Those of them that have brought a larger group.
    pub(super) growers: BTreeSet<usize>,
    /// Members that were missed in a shrink. If one is later seen to die it may have gone on without
    /// us first, behind a partition, so its death does not lower the quorum.
    pub(super) once_silent: BTreeSet<usize>,
    /// The highest ballot that this rank has heard of.
    pub(super) promised: u64,
    /// The proposal with the highest ballot that this rank has heard of, even one that it refused.
    /// Those who accepted it may have died since, and quorums leave out the dead.
    pub(super) proposal: Option<(u64, Decision)>,
    pub(super) decided: Option<Decision>,
    /// Whether this rank has acted on the decision, which makes one group only.
    pub(super) is_used: bool,
    /// How often this rank has aborted the group. Each ends a shrink's wait for more members.
    pub(super) aborts: u64,
    /// This rank's latest ballot, and who has answered it.
    ballot: u64,
    pub(super) promises: BTreeSet<usize>,
    pub(super) accepts: BTreeSet<usize>,
}

impl Agreement {
    /// A ballot that is `rank`'s alone, and higher than any that it has heard of.
    pub(super) fn begin_ballot(&mut self, rank: usize) -> u64 {
        self.ballot = ((self.promised >> 32) + 1) << 32 | rank as u64;
        self.promises.clear();
        self.accepts.clear();
        self.ballot
    }

    /// Files a vote and returns the answer to it, if any.
    pub(super) fn handle_vote(&mut self, origin: usize, vote: Vote) -> Option<Vote> {
        if let Some(decision) = &self.decided {
            let asks = matches!(
                vote,
                Vote::Volunteer { .. } | Vote::Prepare { .. } | Vote::Propose { .. }
            );
            return asks.then(|| Vote::Decided { decision: decision.clone() });
        }
        match vote {
            Vote::Volunteer { brings_larger } => {
                self.volunteers.insert(origin);
                self.growers.extend(brings_larger.then_some(origin));
            }
            Vote::Prepare { ballot } if ballot > self.promised => {
                self.promised = ballot;
                let (proposed, decision) = self.proposal.clone().unwrap_or_default();
                return Some(Vote::Promise { ballot, proposed, decision });
            }
            Vote::Promise { ballot, proposed, decision } if ballot == self.ballot => {
                self.promises.insert(origin);
                self.note_proposal(proposed, decision);
            }
            Vote::Propose { ballot, decision } => {
                self.note_proposal(ballot, decision);
                self.promised = self.promised.max(ballot);
                return (ballot == self.promised).then_some(Vote::Accept { ballot });
            }
            Vote::Accept { ballot } if ballot == self.ballot => _ = self.accepts.insert(origin),
            Vote::Decided { decision } => self.decided = Some(decision),
            _ => {}
        }
        None
    }

    fn note_proposal(&mut self, ballot: u64, decision: Decision) {
        if ballot > self.proposal.as_ref().map_or(0, |(known, _)| *known) {
            self.proposal = Some((ballot, decision));
        }
    }
}
