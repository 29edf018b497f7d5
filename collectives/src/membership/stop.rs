//! Stopping a group for the earliest of its ranks' claims, whichever is made first.

use std::time::{Duration, Instant};

use super::group::Member;
use super::job::Poll;
use super::notice::{Claim, Fault, MAX_ACCOUNT_BYTES, Notice};
use crate::Cause;

/// How long a claim waits for ranks that may yet make an earlier one.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often it asks them where they are, plus a share for each.
const ROUND: Duration = Duration::from_millis(40);
const ROUND_PER_RANK: Duration = Duration::from_micros(200);

/// This rank's wait for the first of all claims.
#[derive(Debug)]
pub(crate) struct Stop {
    since: Instant,
    next_round: Instant,
}

impl Member<'_> {
    pub(crate) fn begin_stop(&mut self, mut claim: Claim) -> Stop {
        claim.account = Fault::new(Cause::Aborted, Vec::new(), claim.account).account;
        if claim.details.len() > MAX_ACCOUNT_BYTES {
            claim.details.clear();
        }
        if self.fault().is_none() {
            self.broadcast(Notice::Claim(claim.clone()));
            self.group.claims.insert(self.rank(), claim);
        }
        Stop { since: self.now, next_round: self.now }
    }

    /// The fault for this rank to declare, or `None` if the group has failed meanwhile.
    ///
    /// The first claimant decides, and the others only if it doesn't.
    pub(crate) fn poll_stop(&mut self, stop: &mut Stop) -> Poll<Option<Fault>> {
        let Some((first, claim)) = self.first_claim().filter(|_| self.fault().is_none()) else {
            return Poll::Ready(None);
        };
        if self.now < stop.next_round {
            return Poll::Pending(stop.next_round);
        }
        let mut open = self.group.members.to_vec();
        open.retain(|rank| !self.group.claims.contains_key(rank) && !self.is_out(*rank));
        let waited = self.now - stop.since;
        let is_waiting =
            |rank| self.group.reports.get(rank).is_some_and(|it| !it.awaits.is_empty());
        let is_due = if first == self.rank() {
            open.iter().all(|rank| waited >= ROUND && is_waiting(rank)) || waited > PATIENCE
        } else {
            self.is_out(first) || waited > 2 * PATIENCE
        };
        if is_due {
            return Poll::Ready(Some(Fault::new(
                Cause::Aborted,
                vec![first],
                claim.account.clone(),
            )));
        }
        if first == self.rank() {
            // All must be waiting in one round: a rank that waited before may have gone on.
            self.group.reports.clear();
            open.iter().for_each(|&rank| self.send(rank, Notice::Probe { focus: u64::MAX }));
        }
        stop.next_round = self.now + ROUND + ROUND_PER_RANK * open.len() as u32;
        Poll::Pending(stop.next_round)
    }

    /// The first claim so far, and whose it is.
    pub(crate) fn first_claim(&self) -> Option<(usize, &Claim)> {
        let claims = self.group.claims.iter().map(|(rank, claim)| (*rank, claim));
        claims.min_by_key(|(rank, claim)| (claim.precedence, *rank))
    }

    /// The claim for which the group has failed, if that is why it has.
    pub(crate) fn winning_claim(&self) -> Option<&Claim> {
        let fault = self.fault()?;
        self.group.claims.get(&fault.ranks[0]).filter(|claim| claim.account == fault.account)
    }
}
