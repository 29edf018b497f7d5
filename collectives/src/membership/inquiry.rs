//! From a symptom that one call has met to a verdict for the whole group.

use std::time::{Duration, Instant};

use super::group::Member;
use super::job::Poll;
use super::notice::Fault;
use super::verdict::{self, Overdue};
use crate::{Call, Cause};

/// How long ranks have to answer a census before they count as silent, plus a share for each.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
const ANSWER_LIMIT_PER_RANK: Duration = Duration::from_millis(8);
/// How long a mismatch waits for the ranks that have yet to make their call.
const STRAGGLER_LIMIT: Duration = Duration::from_millis(500);
/// How long a broken link waits for the control channel to explain it.
const EXPLANATION_LIMIT: Duration = Duration::from_secs(2);

/// Why a call can't go on. The rank that it names need not be the one at fault.
#[derive(Debug)]
pub(crate) enum Symptom {
    /// The group has its verdict.
    Failed(Fault),
    /// A rank that the call needs has gone.
    Absence(usize),
    /// A rank has made this other call.
    Mismatch(usize, Call),
    /// In this call, the fault's two ranks disagree on how much one sends to the other.
    Counts(Fault),
    /// The link to a rank broke for this reason.
    BrokenLink(usize, String),
    /// What came over the link from a rank is not what that sent.
    Tampering(usize),
    /// There has been no progress for the whole timeout.
    Overdue { awaited: Vec<usize>, since: Instant, timeout: Duration },
}

/// The search for a symptom's cause. It always ends in a fault.
#[derive(Debug)]
pub(crate) struct Inquiry {
    call: Call,
    symptom: Symptom,
    /// When it was first polled.
    since: Option<Instant>,
    /// A verdict that waits for its stacks, and until when.
    verdict: Option<(Fault, Instant)>,
}

impl Inquiry {
    pub(crate) fn new(call: Call, symptom: Symptom) -> Self {
        Self { call, symptom, since: None, verdict: None }
    }
}

impl Member<'_> {
    /// Decides whether a collective that has just been recorded may begin.
    pub(crate) fn check_begin(&mut self, call: Call) -> Result<(), Symptom> {
        self.refresh_census();
        self.check_calls(call)?;
        self.first_casualty().map_or(Ok(()), |(rank, _)| Err(Symptom::Absence(rank)))
    }

    /// Fails if the group has, if a rank is known to have called something else, or if one has left
    /// without making this call.
    pub(crate) fn check_calls(&self, call: Call) -> Result<(), Symptom> {
        let group = &*self.group;
        let failed = group.fault.clone().map(Symptom::Failed);
        let mismatch = || {
            let mut statuses = group.statuses();
            statuses.find_map(|(rank, it)| Some(Symptom::Mismatch(rank, group.mismatch_in(it)?)))
        };
        let leaver = || {
            let leavers = group.leavers.iter().filter(|_| call.is_collective());
            let early = leavers.filter(|(_, leaver)| leaver.status.begun <= call.sequence());
            early.min_by_key(|(_, leaver)| leaver.at).map(|(rank, _)| Symptom::Absence(*rank))
        };
        failed.or_else(mismatch).or_else(leaver).map_or(Ok(()), Err)
    }

    /// The fault, which is then for the caller to [`declare`](Self::declare).
    pub(crate) fn poll_inquiry(&mut self, inquiry: &mut Inquiry) -> Poll<Fault> {
        if let Some(fault) = self.fault() {
            return Poll::Ready(fault.clone());
        }
        let (call, began) = (inquiry.call, *inquiry.since.get_or_insert(self.now));
        let shares = ANSWER_LIMIT_PER_RANK * self.job.roster.size() as u32;
        if let Some((fault, until)) = &inquiry.verdict {
            let is_complete = self.now >= *until || self.missing_stacks(fault).is_empty();
            return if is_complete { Poll::Ready(fault.clone()) } else { Poll::Pending(*until) };
        }
        Poll::Ready(match inquiry.symptom {
            Symptom::Failed(ref fault) => fault.clone(),
            Symptom::Absence(rank) => self.blame_absence(rank),
            Symptom::Mismatch(rank, theirs) => {
                let focus = call.sequence().min(theirs.sequence());
                self.join_census(focus);
                let until = began + STRAGGLER_LIMIT + shares;
                if self.now < until && !self.have_all_called(focus) {
                    return Poll::Pending(until);
                }
                self.blame_mismatch(call, rank, theirs)
            }
            Symptom::Counts(ref fault) => {
                self.join_census(call.sequence());
                let until = began + STRAGGLER_LIMIT + shares;
                if self.now < until && !self.has_called(fault.ranks[0], call.sequence()) {
                    return Poll::Pending(until);
                }
                let pick = |rank, _| fault.ranks.contains(&rank).then_some(call.sequence());
                Fault { calls: self.call_sites(pick), ..fault.clone() }
            }
            Symptom::BrokenLink(rank, ref reason) => {
                let is_gone = self.group.is_done(rank) || self.has_departed(rank);
                if self.now < began + EXPLANATION_LIMIT && !is_gone {
                    return Poll::Pending(began + EXPLANATION_LIMIT);
                }
                if let Err(symptom) = self.check_calls(call) {
                    *inquiry = Inquiry::new(call, symptom);
                    return self.poll_inquiry(inquiry);
                }
                if is_gone { self.blame_absence(rank) } else { self.blame_link(rank, reason) }
            }
            Symptom::Tampering(rank) => self.job.blame_tampering("link", rank, self.rank()),
            Symptom::Overdue { ref awaited, since, timeout } => {
                self.join_census(if call.is_collective() { call.sequence() } else { u64::MAX });
                let until = began + ANSWER_LIMIT + shares;
                if self.now < until && !self.have_all_answered() {
                    return Poll::Pending(until);
                }
                let fault = self.blame_delay(call, awaited, since, timeout);
                self.ask_for_stacks(&fault);
                inquiry.verdict = Some((fault, self.now + ANSWER_LIMIT + shares));
                return self.poll_inquiry(inquiry);
            }
        })
    }

    /// Whether `rank` has said that it has made the collective `focus`, or never will say.
    fn has_called(&self, rank: usize, focus: u64) -> bool {
        self.group.census.get(&rank).is_some_and(|it| it.begun > focus) || self.is_out(rank)
    }

    fn have_all_called(&self, focus: u64) -> bool {
        self.group.members.iter().all(|&rank| self.has_called(rank, focus))
    }

    fn have_all_answered(&self) -> bool {
        let mut everyone = 0..self.job.roster.size();
        everyone.all(|rank| self.group.census.contains_key(&rank) || self.has_departed(rank))
    }

    fn known_calls(&self) -> impl Iterator<Item = (usize, Call)> {
        let ours = self.group.record.up_to(u64::MAX, u64::MAX).into_iter();
        let statuses = self.group.statuses();
        statuses
            .flat_map(|(rank, status)| status.calls.iter().map(move |&call| (rank, call)))
            .chain(ours.map(|call| (self.rank(), call)))
    }

    fn find_mismatch(&self, heard: Option<(usize, Call)>) -> Option<Fault> {
        let (fault, sequence) = verdict::mismatch(self.known_calls().chain(heard))?;
        Some(Fault { calls: self.call_sites(|_, _| Some(sequence)), ..fault })
    }

    fn blame_mismatch(&self, call: Call, rank: usize, theirs: Call) -> Fault {
        self.find_mismatch(Some((rank, theirs))).unwrap_or_else(|| {
            let (witness, ours, other) = (self.rank(), call.sequence(), theirs.sequence());
            let account = format!(
                "rank {rank} is out of step: it sent operation {other}, {theirs}, \
                 to rank {witness}, which is at operation {ours}, {call}"
            );
            let pick = |it, _| (it == rank).then_some(other).or((it == witness).then_some(ours));
            Fault {
                calls: self.call_sites(pick),
                ..Fault::new(Cause::Mismatch, vec![rank], account)
            }
        })
    }

    fn blame_link(&self, rank: usize, reason: &str) -> Fault {
        let account = format!("the link from rank {} to rank {rank} broke: {reason}", self.rank());
        Fault::new(Cause::Disconnected, vec![rank], account)
    }

    /// Explains why `call` has made no progress from `since` up to its deadline.
    fn blame_delay(
        &self,
        call: Call,
        awaited: &[usize],
        since: Instant,
        waited: Duration,
    ) -> Fault {
        if let Some((rank, _)) = self.first_casualty() {
            return self.blame_absence(rank);
        }
        let mut fault = self.find_mismatch(None).unwrap_or_else(|| {
            let mut members = self.group.members.to_vec();
            members.retain(|&rank| !self.is_out(rank));
            let (witness, census) = (self.rank(), &self.group.census);
            let overdue = Overdue { witness, call, waited, awaited, members: &members, census };
            self.with_delay_evidence(overdue.verdict(), call)
        });
        if let Some(obstacle) = self.job.roster.obstacle(fault.ranks[0]) {
            let account = format!("{} ({obstacle})", fault.account);
            fault = fault.retold(account);
        }
        if fault.cause == Cause::Late { self.root_of(fault, since..=self.now) } else { fault }
    }
}
