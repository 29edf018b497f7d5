//! How the members of a group agree on who goes on: the survivors of a failure, or all of them
//! with newcomers. Each that asks to is a Paxos proposer.
//!
//! A quorum is a strict majority of the members that are not proven gone. Two ranks may know of
//! different deaths, so their quorums need not meet. But then one of the two holds a rank that the
//! other knows to be gone, and so the other has heard every ballot which that rank had. Hence a
//! proposer takes up any earlier proposal that it has heard, and yields to any later ballot.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rankwise_transport::mesh::Departure;

use super::group::Member;
use super::job::Poll;
use super::notice::{Decision, Notice, Vote};
use crate::{ArgumentError, Cause, Error};

/// How long a proposer waits for a quorum, and how long it leaves the turn to each lower rank.
const PHASE: Duration = Duration::from_millis(500);
const MAX_TURNS: usize = 8;
const MAX_BALLOTS: u32 = 10;
/// A patience beyond this might not fit in an `Instant`.
const MAX_PATIENCE: Duration = Duration::from_secs(1 << 32);

#[derive(Debug)]
enum Phase {
    /// Waits this long for the members that may still come.
    Gather(Duration),
    /// Leaves it to the lower ranks.
    Defer,
    Prepare(u64),
    Propose(u64, Decision),
}

/// One call of `shrink`.
#[derive(Debug)]
pub(crate) struct Shrink {
    phase: Phase,
    /// When the phase began.
    since: Instant,
    ballots: u32,
    /// How often this rank had aborted the group before.
    aborts: u64,
}

impl Member<'_> {
    /// Asks to go on, and will wait up to `patience` for members that may still come.
    pub(crate) fn begin_shrink(&mut self, patience: Duration, brings_larger: bool) -> Shrink {
        let blamed = self.group.fault.iter().filter(|fault| fault.cause == Cause::Unresponsive);
        let cut_off = self.job.departures.iter().filter(|(_, departed)| departed.was_silent);
        let silent = blamed.flat_map(|fault| &fault.ranks).chain(cut_off.map(|(rank, _)| rank));
        self.group.agreement.once_silent.extend(silent);
        self.announce(Vote::Volunteer { brings_larger });
        let phase = Phase::Gather(patience.min(MAX_PATIENCE));
        Shrink { phase, since: self.now, ballots: 0, aborts: self.group.agreement.aborts }
    }

    /// Ends the wait of any shrink for more members.
    pub(crate) fn interrupt_shrink(&mut self) {
        self.group.agreement.aborts += 1;
        self.wake();
    }

    /// Who goes on, this rank among them. [`Error::Closed`] means that this rank
    /// has closed or aborted the group.
    pub(crate) fn poll_shrink(&mut self, shrink: &mut Shrink) -> Poll<Result<Decision, Error>> {
        loop {
            // The others count a rank that has left as gone, so it must not go on beside them.
            if self.group.has_left {
                return Poll::Ready(Err(Error::Closed));
            }
            let agreement = &self.group.agreement;
            if let Some(decision) = agreement.decided.clone() {
                return Poll::Ready(self.act_on(decision));
            }
            let until = shrink.since + self.length_of(&shrink.phase);
            let is_due = self.now >= until;
            let has_won = |ballot, votes| agreement.promised == ballot && self.is_quorum(votes);
            shrink.phase = match shrink.phase {
                Phase::Gather(_) if agreement.aborts != shrink.aborts => {
                    return Poll::Ready(Err(Error::Closed));
                }
                Phase::Gather(_) if is_due || self.have_all_come() => Phase::Defer,
                Phase::Defer if is_due && self.is_quorum(&agreement.volunteers) => {
                    shrink.ballots += 1;
                    let ballot = self.group.agreement.begin_ballot(self.rank());
                    self.announce(Vote::Prepare { ballot });
                    Phase::Prepare(ballot)
                }
                Phase::Defer if is_due => return Poll::Ready(Err(self.give_up())),
                Phase::Prepare(ballot) if has_won(ballot, &agreement.promises) => {
                    let Some(decision) = self.proposal() else {
                        return Poll::Ready(Err(self.give_up()));
                    };
                    self.announce(Vote::Propose { ballot, decision: decision.clone() });
                    Phase::Propose(ballot, decision)
                }
                Phase::Propose(ballot, ref decision) if has_won(ballot, &agreement.accepts) => {
                    return Poll::Ready(self.act_on(decision.clone()));
                }
                _ if !is_due => return Poll::Pending(until),
                _ if shrink.ballots < MAX_BALLOTS => Phase::Defer,
                _ => return Poll::Ready(Err(self.give_up())),
            };
            shrink.since = self.now;
        }
    }

    fn length_of(&self, phase: &Phase) -> Duration {
        match phase {
            Phase::Gather(patience) => *patience,
            Phase::Defer => {
                let lower = self.volunteers().take_while(|&rank| rank != self.rank());
                PHASE * lower.take(MAX_TURNS).count() as u32
            }
            Phase::Prepare(_) | Phase::Propose(..) => PHASE,
        }
    }

    fn announce(&mut self, vote: Vote) {
        self.broadcast(Notice::Vote(vote.clone()));
        self.handle_vote(self.rank(), vote);
        self.wake();
    }

    /// Whether it is proven that `rank` will never vote again.
    fn is_gone(&self, rank: usize) -> bool {
        let how = self.job.departures.get(&rank).map(|departed| &departed.how);
        matches!(how, Some(Departure::Died | Departure::Goodbye))
            || self.group.leavers.contains_key(&rank)
    }

    fn was_silent(&self, rank: usize) -> bool {
        self.group.agreement.once_silent.contains(&rank)
            || self.job.departures.get(&rank).is_some_and(|departed| departed.was_silent)
    }

    fn volunteers(&self) -> impl Iterator<Item = usize> {
        self.group.agreement.volunteers.iter().copied().filter(|&rank| !self.is_gone(rank))
    }

    /// How many members may be alive, or may have gone on elsewhere.
    fn possible(&self) -> usize {
        let may_go_on = |&&rank: &&usize| {
            !self.is_gone(rank) || self.was_silent(rank) || self.group.returned.contains(&rank)
        };
        self.group.members.iter().filter(may_go_on).count()
    }

    fn is_quorum(&self, ranks: &BTreeSet<usize>) -> bool {
        let present = ranks.iter().filter(|&&rank| !self.is_gone(rank)).count();
        // The other half was never a majority, and once it has died it can't become one.
        let is_all =
            || self.group.members.iter().all(|&it| ranks.contains(&it) || self.is_gone(it));
        2 * present > self.possible() || 2 * present == self.possible() && present > 0 && is_all()
    }

    fn have_all_come(&self) -> bool {
        let volunteers = &self.group.agreement.volunteers;
        let is_settled = |&rank: &usize| {
            volunteers.contains(&rank) || self.was_silent(rank) || self.is_out(rank)
        };
        self.group.members.iter().all(is_settled) && self.is_quorum(volunteers)
    }

    /// What may have been decided already, or else the volunteers, if they are still a majority.
    fn proposal(&self) -> Option<Decision> {
        let volunteers = &self.group.agreement.volunteers;
        if let Some((_, decision)) = &self.group.agreement.proposal {
            return Some(decision.clone());
        }
        let goes_on = |rank: &usize| volunteers.contains(rank) && !self.is_gone(*rank);
        let survivors = self.group.members.iter().copied().filter(goes_on).collect();
        let is_ready = |rank: &usize| goes_on(rank) && self.group.agreement.growers.contains(rank);
        let grows = self.group.members.iter().all(is_ready);
        self.is_quorum(volunteers).then_some(Decision { survivors, grows })
    }

    fn give_up(&mut self) -> Error {
        let volunteers = &self.group.agreement.volunteers;
        let mut absent = self.group.members.to_vec();
        absent.retain(|rank| !volunteers.contains(rank) && !self.is_gone(*rank));
        self.group.agreement.once_silent.extend(absent);
        Error::NoMajority { present: self.volunteers().collect(), possible: self.possible() }
    }

    fn act_on(&mut self, decision: Decision) -> Result<Decision, Error> {
        // Everyone repeats it, so that nobody hears of this rank's leaving before the decision.
        self.announce(Vote::Decided { decision: decision.clone() });
        if !decision.survivors.contains(&self.rank()) {
            Err(Error::Excluded { survivors: decision.survivors.to_vec() })
        } else if std::mem::replace(&mut self.group.agreement.is_used, true) {
            Err(ArgumentError::AlreadyShrunk.into())
        } else {
            Ok(decision)
        }
    }
}
