//! The other ranks' side: posts entries, and waits for a verdict with its own id.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::attempt::{Attempt, Envelope, Published};
use super::participant::Participant;
use super::record::{Entry, Round, VERSION, Verdict};
use super::{Claimant, RendezvousError, Roster};
use crate::net::{Backoff, deadline_after};
use crate::store::Store;

/// Time beyond the deadline for a rank that is known to be there: for the leader to say who is
/// missing, and for the second round.
pub(super) const GRACE: Duration = Duration::from_secs(3);

/// Waits are cut into pieces, because PyTorch's older server wakes nobody for a compare-and-set.
fn waits() -> Backoff {
    Backoff::new(Duration::from_millis(50), Duration::from_secs(1))
}

/// `keys` is the job's part of `store`.
pub(super) fn follow(
    me: &Participant,
    keys: &dyn Store,
    store: &dyn Store,
) -> Result<Roster, RendezvousError> {
    let mut waits = waits();
    loop {
        if let Some(attempt) = Attempt::latest(keys, me.secret())? {
            let follower = Follower { me, attempt, store, is_refused: Cell::new(false) };
            if let Some(roster) = follower.take_part()? {
                return Ok(roster);
            }
            if Instant::now() < me.deadline + GRACE {
                continue;
            }
        }
        let pause = waits.next(me.deadline);
        if pause.is_none() || me.progress.is_look_due() {
            me.look_around(store);
        }
        let Some(pause) = pause else { return Err(me.no_leader("")) };
        me.report_if_due(&me.no_leader(""));
        Attempt::wait_for_any(keys, me.progress.limit(pause))?;
    }
}

struct Follower<'a> {
    me: &'a Participant<'a>,
    attempt: Attempt<'a>,
    store: &'a dyn Store,
    is_refused: Cell<bool>,
}

impl Follower<'_> {
    /// Returns `None` if the attempt was replaced.
    fn take_part(&self) -> Result<Option<Roster>, RendezvousError> {
        let (me, attempt, route) = (self.me, self.attempt, self.store.route());
        let (rank, size) = (me.rank(), me.claim.size);
        self.post(Entry::Claim(me.claim.clone()))?;
        let members = match self.await_verdict(Round::Claims, me.deadline)? {
            None => return Ok(None),
            Some(Verdict::Members(members)) if members.len() == size && rank < size => members,
            Some(_) => return Err(unreadable("it does not list every rank")),
        };
        let (listener, offer) = me
            .listen(route, &members)
            .inspect_err(|error| _ = self.post(Entry::Failed(error.to_string())))?;
        self.post(Entry::Offer(offer.clone()))?;
        match self.await_verdict(Round::Offers, me.deadline.max(deadline_after(GRACE)))? {
            None => Ok(None),
            Some(Verdict::Offers(offers)) if offers.len() == size && offers[rank] == offer => {
                me.roster(attempt, members, &offers, route, listener).map(Some)
            }
            Some(_) => Err(unreadable("it does not list every rank's present address")),
        }
    }

    fn post(&self, entry: Entry) -> Result<(), RendezvousError> {
        Ok(self.attempt.post(self.me.rank(), self.me.id, &entry)?)
    }

    /// Returns `None` if the attempt was replaced. A verdict of failure is returned as the error.
    fn await_verdict(
        &self,
        round: Round,
        mut deadline: Instant,
    ) -> Result<Option<Verdict>, RendezvousError> {
        let mut waits = waits();
        let (mut out_of_time, mut told_replaced) = (false, false);
        loop {
            // In this order, because the leader may finish this attempt and begin its next before
            // this rank has read the verdict.
            let is_latest = self.attempt.is_latest()?;
            let published = self.attempt.verdict(round)?;
            if let Published::Sealed(envelope) = &published {
                if envelope.ids.contains(&self.me.id) {
                    return self.open(envelope).map(Some);
                }
                if is_latest && let Some(error) = self.lost_rank_zero(envelope) {
                    return Err(error);
                }
            }
            if !is_latest {
                return Ok(None);
            }
            let Some(pause) = waits.next(deadline) else {
                if out_of_time {
                    self.me.look_around(self.store);
                    self.read_outlook()?;
                    return Err(self.me.no_leader(&self.explain(&published)));
                }
                // Only a live leader knows who is missing: the log may be that of a dead attempt.
                self.post(Entry::OutOfTime(round, self.me.config.timeout))?;
                (out_of_time, deadline) = (true, deadline_after(GRACE));
                continue;
            };
            self.report_progress(&published)?;
            let pause = self.me.progress.limit(pause);
            match published {
                Published::Nothing => _ = self.attempt.wait_for_verdict(round, pause)?,
                _ if told_replaced => std::thread::sleep(pause),
                _ => told_replaced = self.attempt.wait_until_replaced(pause)?,
            }
        }
    }

    fn report_progress(&self, published: &Published) -> Result<(), RendezvousError> {
        let progress = &self.me.progress;
        if progress.is_look_due() || progress.is_report_due() {
            self.me.look_around(self.store);
            let outlook = self.read_outlook()?.filter(|_| matches!(published, Published::Nothing));
            let own = || self.me.no_leader(&self.explain(published));
            self.me.report_if_due(&outlook.unwrap_or_else(own));
        }
        Ok(())
    }

    /// Whom the leader waits for, if it has admitted this rank. A refusal is kept as a hint.
    fn read_outlook(&self) -> Result<Option<RendezvousError>, RendezvousError> {
        let Published::Sealed(envelope) = self.attempt.outlook()? else { return Ok(None) };
        let Err(outlook) = self.open(&envelope) else { return Ok(None) };
        let RendezvousError::Missing { ranks, hint, .. } = &outlook else { return Ok(None) };
        if envelope.ids.contains(&self.me.id) {
            self.is_refused.set(true);
            self.me.progress.hints.add(hint.clone());
        }
        Ok((!self.is_refused.get() && !ranks.contains(&self.me.rank())).then_some(outlook))
    }

    fn open(&self, envelope: &Envelope) -> Result<Verdict, RendezvousError> {
        if envelope.version != VERSION {
            let (leader_version, rank) = (envelope.version, self.me.rank());
            return Err(RendezvousError::VersionMismatch {
                leader_version,
                rank,
                version: VERSION,
            });
        }
        match Verdict::decode(&envelope.body) {
            Ok(Verdict::Failed(error)) => Err(error),
            Ok(verdict) => Ok(verdict),
            Err(error) => Err(unreadable(&error.to_string())),
        }
    }

    /// A rank 0 follows only after it was replaced, so what it finds is never an old attempt.
    fn lost_rank_zero(&self, envelope: &Envelope) -> Option<RendezvousError> {
        let second = self.me.claim.who.clone();
        (second.rank == 0).then_some(())?;
        let Ok(Verdict::Members(members)) = self.open(envelope) else { return None };
        let winner = members.into_iter().next()?;
        let first = Box::new(Claimant { rank: 0, host_name: winner.host_name, pid: winner.pid });
        Some(RendezvousError::DuplicateRank { first, second })
    }

    /// What a verdict that is for others says about this rank's timeout.
    fn explain(&self, published: &Published) -> String {
        let envelope = match published {
            Published::Sealed(envelope) => envelope,
            Published::Foreign => return "the last rank 0 to come has a different token".into(),
            _ if self.is_refused.get() => return String::new(),
            Published::Nothing | Published::Abandoned => {
                return "the last rank 0 to come has not answered".into();
            }
        };
        let holder = match self.open(envelope) {
            Err(error) => return format!("an earlier attempt failed: {error}"),
            Ok(Verdict::Members(members)) => members.into_iter().nth(self.me.rank()),
            Ok(_) => None,
        };
        let holder = holder.map_or_else(String::new, |holder| {
            format!(", with pid {} on {} as rank {}", holder.pid, holder.host_name, self.me.rank())
        });
        format!("an earlier attempt went ahead without this process{holder}")
    }
}

fn unreadable(reason: &str) -> RendezvousError {
    RendezvousError::System(format!("cannot use rank 0's answer: {reason}"))
}
