//! Finding out what went wrong, once a thread has seen a symptom.

use std::io;
use std::time::{Duration, Instant};

use super::notice::{Fault, Notice};
use super::verdict::{self, Overdue};
use super::{Awaited, Health, Pace, State, Wait};
use crate::{Call, Cause, Error};

/// How long ranks have to answer a census before they count as silent, plus a share for each.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
const ANSWER_LIMIT_PER_RANK: Duration = Duration::from_millis(8);
/// How long a mismatch waits for the ranks that have yet to make their call.
const STRAGGLER_LIMIT: Duration = Duration::from_millis(500);
/// How long a broken link waits for the control channel to explain it.
const EXPLANATION_LIMIT: Duration = Duration::from_secs(2);
/// A rank that exits without closing may have done its part, and a message may be newer than its
/// link. So a wait that does not plainly depend on a rank outlasts that rank by this much.
pub(super) const GRACE: Duration = Duration::from_millis(250);

impl Health {
    /// Decides whether a collective may begin although something has happened.
    #[cold]
    pub(super) fn inspect_before(&self, call: Call) -> Result<(), Error> {
        let focus = self.state().focus;
        if let Some(focus) = focus.filter(|&focus| call.sequence() <= focus) {
            self.answer_census(focus);
        }
        self.inspect_calls(call)?;
        let casualty = self.state().casualties().next().map(|(rank, ..)| *rank);
        casualty.map_or(Ok(()), |rank| Err(self.blame_absence(rank, call)))
    }

    /// Whether `peer` has gone without closing the group.
    pub(crate) fn has_lost(&self, peer: usize) -> bool {
        self.is_alarmed() && self.state().casualties().any(|(rank, ..)| *rank == self.members[peer])
    }

    /// Refuses a send to a rank that will never take it.
    #[cold]
    pub(crate) fn inspect_target(&self, peer: usize, call: Call) -> Result<(), Error> {
        let rank = self.members[peer];
        let state = self.state();
        let gone = state.leavers.contains_key(&rank) || state.has_departed(rank);
        drop(state);
        if gone { Err(self.blame_absence(rank, call)) } else { Ok(()) }
    }

    /// Fails if the group has, if a rank is known to have called something else, or if one has left
    /// without making this call.
    pub(super) fn inspect_calls(&self, call: Call) -> Result<(), Error> {
        if self.has_failed() {
            return Err(self.error(Some(call)));
        }
        let state = self.state();
        let dissent =
            state.statuses().find_map(|(rank, status)| Some((rank, self.dissent_in(status)?)));
        let early = state
            .leavers
            .iter()
            .filter(|(_, it)| call.is_collective() && it.status.begun <= call.sequence());
        let leaver = early.min_by_key(|(_, leaver)| leaver.at).map(|(rank, _)| *rank);
        drop(state);
        match (dissent, leaver) {
            (Some((rank, theirs)), _) => Err(self.blame_mismatch(call, rank, theirs)),
            (None, Some(rank)) => Err(self.blame_absence(rank, call)),
            (None, None) => Ok(()),
        }
    }

    /// Fails if a rank's going ends a wait that has been stalled `since`. Otherwise says how soon one will.
    pub(crate) fn inspect_absences(
        &self,
        call: Call,
        awaited: &[Awaited],
        since: Instant,
    ) -> Result<Duration, Error> {
        let state = self.state();
        let mut verdicts: Vec<(Instant, usize)> = Vec::new();
        let is_awaited = |rank| {
            awaited
                .iter()
                .filter(move |it| it.peer().is_some_and(|peer| self.members[peer] == rank))
        };
        for &(rank, _, at) in state.casualties() {
            // Other messages count as progress, and must not keep one to or from a dead rank waiting.
            let needs_it = !call.is_collective() && is_awaited(rank).next().is_some();
            let from = if needs_it { at } else { at.max(since) };
            verdicts.push((from + GRACE, rank));
        }
        for (&rank, leaver) in &state.leavers {
            if is_awaited(rank).any(|it| leaver.done || matches!(it, Awaited::Taker(_))) {
                verdicts.push((leaver.at.max(since) + GRACE, rank));
            }
        }
        let done = || state.leavers.iter().filter(|(_, leaver)| leaver.done);
        if awaited.contains(&Awaited::Anyone) && done().count() + 1 == self.members.len() {
            verdicts
                .extend(done().map(|(&rank, leaver)| (leaver.at.max(since) + GRACE, rank)).max());
        }
        drop(state);
        match verdicts.into_iter().min() {
            Some((due, rank)) if due <= Instant::now() => Err(self.blame_absence(rank, call)),
            Some((due, _)) => Ok(due.saturating_duration_since(Instant::now())),
            None => Ok(Duration::MAX),
        }
    }

    /// Explains why the link to `peer` broke.
    #[cold]
    pub(crate) fn link_lost(&self, peer: usize, reason: &io::Error, call: Call) -> Error {
        let rank = self.members[peer];
        let is_gone = |state: &State| {
            state.leavers.get(&rank).is_some_and(|it| it.done) || state.has_departed(rank)
        };
        let gone = is_gone(
            &self.wait_for(EXPLANATION_LIMIT, |state| state.fault.is_some() || is_gone(state)),
        );
        match self.inspect_calls(call) {
            Err(error) => error,
            Ok(()) if gone => self.blame_absence(rank, call),
            Ok(()) => {
                let account =
                    format!("the link from rank {} to rank {rank} broke: {reason}", self.rank());
                self.fail(Fault::new(Cause::Disconnected, vec![rank], account), Some(call))
            }
        }
    }

    /// Explains why `peer` sent `theirs` where this rank expected `call`.
    #[cold]
    pub(crate) fn disagreement(&self, call: Call, peer: usize, theirs: Call) -> Error {
        self.blame_mismatch(call, self.members[peer], theirs)
    }

    /// Reports an all-to-all in which `peer` sends another count than this rank expects.
    #[cold]
    pub(crate) fn counts_differ(
        &self,
        call: Call,
        peer: usize,
        sent_bytes: u64,
        expected_bytes: usize,
    ) -> Error {
        let (sender, size) = (self.members[peer], call.dtype().map_or(1, |dtype| dtype.size()));
        let account = format!(
            "operation {}: in {call}, rank {sender} sends {} elements to rank {}, which expects {}",
            call.sequence(),
            sent_bytes / size as u64,
            self.rank(),
            expected_bytes / size,
        );
        self.fail(Fault::new(Cause::Mismatch, vec![sender, self.rank()], account), Some(call))
    }

    fn blame_mismatch(&self, call: Call, rank: usize, theirs: Call) -> Error {
        let focus = call.sequence().min(theirs.sequence());
        self.join_census(focus);
        let state = self.wait_for(self.census_limit(STRAGGLER_LIMIT), |state| {
            let has_called =
                |rank| state.census.get(rank).is_some_and(|status| status.begun > focus);
            let is_out = |rank| state.leavers.contains_key(rank) || state.has_departed(*rank);
            state.fault.is_some()
                || self.members.iter().all(|rank| has_called(rank) || is_out(rank))
        });
        let fault = verdict::mismatch(self.known_calls(&state).chain([(rank, theirs)])).unwrap_or_else(|| {
            let (ours, other) = (call.sequence(), theirs.sequence());
            let account = format!(
                "rank {rank} is out of step: it sent operation {other}, {theirs}, to rank {}, which is at operation {ours}, {call}",
                self.rank()
            );
            Fault::new(Cause::Mismatch, vec![rank], account)
        });
        drop(state);
        self.fail(fault, Some(call))
    }

    /// Explains why `call` has made no progress from `since` up to its deadline.
    pub(super) fn overdue(&self, call: Call, awaited: &[usize], since: Instant) -> Error {
        self.join_census(if call.is_collective() { call.sequence() } else { u64::MAX });
        let mut everyone: Vec<usize> = (0..self.control.members().len()).collect();
        everyone.retain(|&rank| !self.registry.has_departed(rank));
        let state = self.wait_for(self.census_limit(ANSWER_LIMIT), |state| {
            state.fault.is_some()
                || everyone
                    .iter()
                    .all(|rank| state.census.contains_key(rank) || state.has_departed(*rank))
        });
        let present =
            |rank: &usize| !state.leavers.contains_key(rank) && !state.has_departed(*rank);
        let members: Vec<usize> = self.members.iter().copied().filter(present).collect();
        let mut fault = verdict::mismatch(self.known_calls(&state)).unwrap_or_else(|| {
            let (witness, waited, census) = (self.rank(), self.timeout_of(call), &state.census);
            Overdue { witness, call, waited, awaited, members: &members, census }.verdict()
        });
        let casualty = state.casualties().next().map(|(rank, ..)| *rank);
        drop(state);
        if let Some(obstacle) = self.control.obstacle(fault.ranks[0]) {
            fault = Fault::new(fault.cause, fault.ranks, format!("{} ({obstacle})", fault.account));
        }
        match casualty {
            Some(rank) => self.blame_absence(rank, call),
            None if fault.cause == Cause::Late => {
                self.fail(self.root_of(fault, since..=Instant::now()), Some(call))
            }
            None => self.fail(fault, Some(call)),
        }
    }

    fn known_calls<'a>(&self, state: &'a State) -> impl Iterator<Item = (usize, Call)> + use<'a> {
        let rank = self.rank();
        let ours =
            self.collectives.up_to(u64::MAX, u64::MAX).into_iter().map(move |call| (rank, call));
        state
            .statuses()
            .flat_map(|(rank, status)| status.calls.iter().map(move |&call| (rank, call)))
            .chain(ours)
    }

    fn census_limit(&self, base: Duration) -> Duration {
        base + ANSWER_LIMIT_PER_RANK * self.control.members().len() as u32
    }

    pub(super) fn join_census(&self, focus: u64) {
        if self.state().focus.is_none() && self.update(|state| state.focus.replace(focus).is_none())
        {
            // So that late notices find it answered even after the group is dropped.
            self.registry.is_first_census(self.id);
            self.answer_census(focus);
        }
    }

    fn answer_census(&self, focus: u64) {
        let status = self.status(focus);
        self.broadcast(&Notice::Census { focus, status: status.clone() });
        self.update(|state| drop(state.census.insert(self.rank(), status)));
    }

    /// Waits until `peer` has finished `call`, so that what this rank sent is known to be accepted.
    pub(crate) fn confirm(&self, peer: usize, call: Call) -> Result<(), Error> {
        let rank = self.members[peer];
        let is_settled = |state: &State| {
            let ended = state
                .statuses()
                .any(|(known, status)| known == rank && status.ended > call.sequence());
            ended || state.has_departed(rank) || state.fault.is_some()
        };
        let mut wait = Wait::new(self, Pace::Background);
        let mut pause = Duration::from_micros(500);
        while !is_settled(&self.state()) {
            let limit = wait.check(call, &[Awaited::Message(peer)])?;
            self.send(rank, &Notice::Probe { focus: call.sequence() });
            drop(self.wait_for(pause.min(limit), is_settled));
            pause = pause.saturating_mul(2).min(Duration::from_millis(50));
        }
        self.inspect_calls(call)
    }
}
