//! A wait that makes no progress: when it asks around, when it warns, and when it gives up.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rankwise_transport::text::numbered;

use super::group::Member;
use super::inquiry::Symptom;
use super::job::{Output, Poll};
use super::notice::Notice;
use crate::Call;

/// A wait counts as stalled, and shows in a census, after this long.
const STALLED: Duration = Duration::from_millis(20);
const FIRST_PROBE: Duration = Duration::from_millis(200);
/// Spreads probes over 256 turns, so that a rank which all wait for is not dialled by all at once.
const PROBE_STAGGER: Duration = Duration::from_millis(6);
const LONGEST_PROBE_GAP: Duration = Duration::from_secs(1);
const MAX_PROBED: usize = 4;
/// A wait is logged after this long or half the deadline, and again whenever it has doubled.
const FIRST_WARNING: Duration = Duration::from_secs(30);
/// A sleep that overruns by more than this is taken to mean that this process was stopped.
const OVERRUN: Duration = Duration::from_millis(200);
/// A rank that exits without closing may have done its part, and a message may be newer than its
/// link. So a wait that does not plainly depend on a rank outlasts that rank by this much.
const GRACE: Duration = Duration::from_millis(250);

/// What a wait needs, and from which rank of the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaited {
    Message(usize),
    /// That it takes what is being sent.
    Taker(usize),
    Anyone,
}

impl Awaited {
    fn peer(self) -> Option<usize> {
        match self {
            Self::Message(peer) | Self::Taker(peer) => Some(peer),
            Self::Anyone => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// With `None`, the wait has no deadline and gives no warnings.
    pub(crate) timeout: Option<Duration>,
    pub(crate) longest_sleep: Duration,
}

/// A wait, from its first check until it makes progress.
#[derive(Debug)]
pub(crate) struct Stall {
    since: Instant,
    last_check: Instant,
    /// What the last check allowed.
    sleep: Duration,
    waited: Duration,
    /// The job's paused time at the last check.
    paused: Duration,
    next_probe: Duration,
    next_warning: Duration,
    /// Its number among the job's waits, once it has stalled.
    number: Option<u64>,
}

impl Stall {
    /// Whether it shows in a census, until [`Member::end_stall`].
    pub(crate) fn is_reported(&self) -> bool {
        self.number.is_some()
    }

    fn count_time(&mut self, now: Instant, paused: Duration) {
        // Time during which this process was itself stopped does not count against its peers.
        let slept = now - std::mem::replace(&mut self.last_check, now);
        // Nor does time during which a rank was paused, though the wait still shows as stalled.
        let pause = paused.saturating_sub(std::mem::replace(&mut self.paused, paused));
        let unpaused = self.waited + slept.saturating_sub(pause).min(self.sleep + OVERRUN);
        self.waited = unpaused.max((self.waited + slept).min(STALLED));
    }
}

impl Member<'_> {
    pub(crate) fn begin_stall(&self, limits: Limits) -> Stall {
        Stall {
            since: self.now,
            last_check: self.now,
            sleep: Duration::ZERO,
            waited: Duration::ZERO,
            paused: self.paused_time(),
            next_probe: FIRST_PROBE + PROBE_STAGGER * (self.rank() % 256) as u32,
            next_warning: limits.timeout.map_or(Duration::MAX, |it| FIRST_WARNING.min(it / 2)),
            number: None,
        }
    }

    pub(crate) fn end_stall(&mut self, stall: &Stall) {
        stall.number.and_then(|number| self.job.waits.remove(&number));
    }

    /// Fails if the wait is hopeless or overdue, and otherwise says how long to sleep at most.
    pub(crate) fn check_stall(
        &mut self,
        stall: &mut Stall,
        call: Call,
        awaited: &[Awaited],
        limits: Limits,
    ) -> Result<Duration, Symptom> {
        let timeout = limits.timeout.unwrap_or(Duration::MAX);
        stall.count_time(self.now, self.paused_time());
        // The call and the alarm may have missed each other in two cores' store buffers.
        self.refresh_census();
        self.check_calls(call)?;
        let grace = self.check_absences(call, awaited, stall.since)?;
        if stall.waited < STALLED.min(timeout) {
            stall.sleep = STALLED.min(grace);
            return Ok(stall.sleep);
        }

        let ranks = self.world_ranks(awaited);
        let number = *stall.number.get_or_insert_with(|| self.job.next_number());
        self.job.waits.insert(number, ranks.clone());
        if stall.waited >= timeout {
            return Err(Symptom::Overdue { awaited: ranks, since: stall.since, timeout });
        }
        if stall.waited >= stall.next_probe {
            stall.next_probe = stall.waited + stall.waited.min(LONGEST_PROBE_GAP);
            self.probe_around(call, &ranks);
        }
        if stall.waited >= stall.next_warning {
            self.warn(call, &ranks, stall.next_warning);
            stall.next_warning = stall.next_warning.saturating_mul(2);
        }
        let next = stall.next_probe.min(stall.next_warning).min(timeout);
        stall.sleep = next.saturating_sub(stall.waited).min(grace).min(limits.longest_sleep);
        Ok(stall.sleep)
    }

    /// Fails if a rank's going ends a wait that has been stalled `since`. Otherwise says how soon one will.
    pub(crate) fn check_absences(
        &self,
        call: Call,
        awaited: &[Awaited],
        since: Instant,
    ) -> Result<Duration, Symptom> {
        let (members, leavers) = (&self.group.members, &self.group.leavers);
        let needs_of = |rank| {
            awaited.iter().filter(move |it| it.peer().is_some_and(|peer| members[peer] == rank))
        };
        let mut absences: Vec<(Instant, usize)> = Vec::new();
        for rank in self.casualties() {
            // Other messages count as progress, and must not keep one to or from a dead rank waiting.
            let is_needed = !call.is_collective() && needs_of(rank).next().is_some();
            let at = self.job.departures[&rank].at;
            absences.push((if is_needed { at } else { at.max(since) }, rank));
        }
        for (&rank, leaver) in leavers {
            if needs_of(rank).any(|it| leaver.done || matches!(it, Awaited::Taker(_))) {
                absences.push((leaver.at.max(since), rank));
            }
        }
        let done = || leavers.iter().filter(|(_, leaver)| leaver.done);
        if awaited.contains(&Awaited::Anyone) && done().count() + 1 == members.len() {
            absences.extend(done().map(|(&rank, leaver)| (leaver.at.max(since), rank)).max());
        }
        match absences.into_iter().min() {
            Some((at, rank)) if at + GRACE <= self.now => Err(Symptom::Absence(rank)),
            Some((at, _)) => Ok(at + GRACE - self.now),
            None => Ok(Duration::MAX),
        }
    }

    fn world_ranks(&self, awaited: &[Awaited]) -> Vec<usize> {
        let members = &self.group.members;
        let mut ranks: BTreeSet<usize> =
            awaited.iter().filter_map(|it| Some(members[it.peer()?])).collect();
        if awaited.contains(&Awaited::Anyone) {
            let is_there = |rank: &&usize| !self.group.leavers.contains_key(rank);
            ranks.extend(members.iter().filter(is_there).filter(|&&rank| rank != self.rank()));
        }
        ranks.into_iter().collect()
    }

    /// Asks `rank` where it is.
    pub(crate) fn probe(&mut self, rank: usize, call: Call) {
        self.send(rank, Notice::Probe { focus: call.sequence() });
    }

    fn probe_around(&mut self, call: Call, awaited: &[usize]) {
        // Asking its neighbours too shows a mismatch while everyone still waits for a third.
        let after = self.group.members.iter().cycle().skip_while(|&&rank| rank != self.rank());
        let neighbours = after.skip(1).take(if call.is_collective() { 2 } else { 0 });
        let probed = awaited.iter().take(MAX_PROBED).chain(neighbours).copied();
        BTreeSet::from_iter(probed).into_iter().for_each(|rank| self.probe(rank, call));
    }

    /// Whether `rank` is known to have finished `call`, or never will be. Gives up at `until`.
    pub(crate) fn poll_delivery(&self, rank: usize, call: Call, until: Instant) -> Poll<bool> {
        let mut statuses = self.group.statuses();
        let ended = statuses.any(|(known, status)| known == rank && status.ended > call.sequence());
        let is_settled = ended || self.has_departed(rank) || self.fault().is_some();
        if is_settled || self.now >= until { Poll::Ready(is_settled) } else { Poll::Pending(until) }
    }

    fn warn(&mut self, call: Call, awaited: &[usize], waited: Duration) {
        let obstacle = awaited.iter().find_map(|&rank| self.job.roster.obstacle(rank));
        let number = format!("operation {}, ", call.sequence());
        self.job.output(Output::Warning(format!(
            "rank {} has waited {waited:.1?} for {} in {}{call}{}",
            self.rank(),
            if awaited.is_empty() { "no other rank".into() } else { numbered("rank", awaited) },
            if call.is_collective() { &number } else { "" },
            obstacle.map_or(String::new(), |obstacle| format!(" ({obstacle})")),
        )));
    }

    /// For how long the job has been paused, all told. That counts against no deadline.
    pub(crate) fn paused_time(&self) -> Duration {
        self.job.leases.paused_time(self.now)
    }

    /// Pauses the job's deadlines for `lease`, in place of this rank's last pause.
    pub(crate) fn pause(&mut self, lease: Duration) {
        self.job.leases.note_own(lease, self.now);
        if self.job.leases.is_news(self.rank(), lease, self.now) {
            self.job.leases.grant(self.rank(), lease, self.now);
            let millis = lease.as_millis().try_into().unwrap_or(u64::MAX);
            self.broadcast(Notice::Pause { millis });
        }
    }
}
