//! A rank's thread: it makes collectives, shrinks its group after each error, and closes it.
//! Where there are newcomers, the first group grows in place of closing.
//!
//! It uses the state machine as `health` does. A collective moves no data: it is done once all
//! members have made the same call, and none is cut off from this rank.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_devices::DType;
use rankwise_transport::mesh::Departure;

use super::checker::{Checker, Violation};
use super::network::Network;
use super::plan::{CALLS, Disruption, LARGER, Plan, Sabotage, between, millis};
use crate::kind::Kind;
use crate::membership::Membership;
use crate::membership::group::Member;
use crate::membership::inquiry::{Inquiry, Symptom};
use crate::membership::job::{Key, Poll, Roster};
use crate::membership::notice::{Claim, Decision, Fault};
use crate::membership::record::Record;
use crate::membership::shrink::Shrink;
use crate::membership::stall::{Awaited, Limits, Stall};
use crate::membership::stop::Stop;
use crate::site::Caller;
use crate::{Call, Cause, Error};

/// A program gives up after so many calls of `shrink`.
const MAX_SHRINKS: u32 = 6;
const LEASE: Duration = millis(1000);

/// Everything outside a rank's own process.
pub(super) struct Outside {
    pub(super) plan: Plan,
    pub(super) network: Network,
    pub(super) checker: Checker,
    pub(super) start: Instant,
    /// By group and number, the call that each peer has made.
    pub(super) calls: BTreeMap<(u64, u64), Vec<Option<Call>>>,
    /// The ranks whose collective may have got further.
    pub(super) to_wake: Vec<usize>,
}

impl Outside {
    pub(super) fn now(&self) -> Instant {
        self.start + self.network.now
    }

    fn take_disruption(
        &mut self,
        rank: usize,
        place: (u64, u64),
        is_during: bool,
    ) -> Option<Disruption> {
        let place = (place.0 % (LARGER - 1), place.1);
        let mut injections = self.plan.injections.iter();
        let index = injections
            .position(|it| (it.rank, it.place, it.is_during) == (rank, place, is_during))?;
        Some(self.plan.injections.remove(index).disruption)
    }
}

#[derive(Debug)]
enum Step {
    Begin,
    /// Renews its lease until then.
    Pause(Instant),
    Wait(Call, Option<Stall>),
    Inquire(Inquiry),
    Stop(Stop),
    /// Its verdict is on its way out.
    Declare,
    Fail,
    Recover,
    Shrink(Shrink),
    Exit,
}

/// What a thread does after a step.
#[derive(Debug)]
pub(super) enum Next {
    /// It is busy for this long, whatever happens.
    Work(Duration),
    /// It sleeps this long at most, or until its group has changed.
    Sleep(Duration),
    /// It sleeps until then at most, or until any input.
    Poll(Instant),
    Inject(Disruption),
    Exit(Departure),
}

const GO_ON: Next = Next::Work(Duration::ZERO);

pub(super) struct Hosts {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) ranks_per_host: usize,
}

impl Roster for Hosts {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn host(&self, rank: usize) -> (usize, &str) {
        (rank / self.ranks_per_host, "h")
    }

    fn obstacle(&self, _rank: usize) -> Option<String> {
        None
    }
}

pub(super) struct Program {
    pub(super) membership: Membership,
    pub(super) key: Key,
    rank: usize,
    members: Arc<[usize]>,
    record: Arc<Record>,
    step: Step,
    shrinks: u32,
    /// A member's end of the group that has the newcomers too, until it is decided.
    larger: Option<(Key, Arc<Record>)>,
    brings_larger: bool,
}

impl Program {
    pub(super) fn new(rank: usize, outside: &Outside) -> Self {
        let Plan { size, newcomers, ranks_per_host, .. } = outside.plan;
        let mut membership = Membership::new(Box::new(Hosts { rank, size, ranks_per_host }));
        let mut join = |id| {
            let record = Arc::new(Record::new());
            (membership.join(id, outside.checker.groups[&id].clone(), record.clone()), record)
        };
        let (key, record) = join(if rank < size - newcomers { 0 } else { LARGER });
        let larger = (newcomers > 0 && key.id == 0).then(|| join(LARGER));
        let (members, step) = (outside.checker.groups[&key.id].clone(), Step::Begin);
        let (shrinks, brings_larger) = Default::default();
        Self { membership, key, rank, members, record, step, shrinks, larger, brings_larger }
    }

    /// Whether this is a newcomer whose first call has not succeeded.
    fn is_outside(&self, plan: &Plan) -> bool {
        let is_newcomer = self.rank >= plan.size - plan.newcomers;
        let is_eager = plan.sabotage == Some(Sabotage::EagerNewcomer);
        is_newcomer && self.key.id == LARGER && self.record.ended() == 0 && !is_eager
    }

    fn member(&mut self, outside: &Outside) -> Member<'_> {
        self.membership.member(outside.now(), self.key).unwrap()
    }

    fn peer(&self) -> usize {
        self.members.binary_search(&self.rank).unwrap()
    }

    pub(super) fn run(&mut self, outside: &mut Outside) -> Result<Next, Violation> {
        let step = std::mem::replace(&mut self.step, Step::Exit);
        let (now, patience, shrinks) = (outside.now(), outside.plan.patience, self.shrinks);
        let gives_up = shrinks == MAX_SHRINKS || self.is_outside(&outside.plan);
        let mut member = self.member(outside);
        let (step, next) = match step {
            Step::Begin => self.begin(outside),
            Step::Pause(until) if now < until => {
                member.pause(LEASE);
                (Step::Pause(until), Next::Work(LEASE / 4))
            }
            Step::Pause(_) => {
                member.pause(Duration::ZERO);
                (Step::Begin, GO_ON)
            }
            Step::Wait(call, stall) => self.wait(outside, call, stall),
            Step::Inquire(mut inquiry) => match member.poll_inquiry(&mut inquiry) {
                Poll::Pending(until) => (Step::Inquire(inquiry), Next::Poll(until)),
                Poll::Ready(fault) => self.declare(outside, fault),
            },
            Step::Stop(mut stop) => match member.poll_stop(&mut stop) {
                Poll::Pending(until) => (Step::Stop(stop), Next::Poll(until)),
                Poll::Ready(Some(fault)) => self.declare(outside, fault),
                Poll::Ready(None) => (Step::Fail, GO_ON),
            },
            Step::Declare => {
                member.handle_declared();
                (Step::Fail, GO_ON)
            }
            Step::Fail => {
                let fault = member.halt().unwrap();
                // The wait has ended with this error.
                member.job.waits.clear();
                let stack = fault.stacks.first().and_then(|&key| member.stack(key));
                let outcome = &mut outside.checker.outcomes[self.rank];
                if outcome.first_fault.is_none() {
                    (outcome.first_fault, outcome.first_stack) = (Some(fault), stack);
                }
                (Step::Recover, Next::Work(outside.network.delay()))
            }
            Step::Recover if gives_up => self.close(outside),
            Step::Recover => {
                self.shrinks += 1;
                outside.checker.outcomes[self.rank].shrank = Some(self.key.id);
                let brings_larger = self.brings_larger;
                (Step::Shrink(self.member(outside).begin_shrink(patience, brings_larger)), GO_ON)
            }
            Step::Shrink(mut shrink) => match member.poll_shrink(&mut shrink) {
                Poll::Pending(until) => (Step::Shrink(shrink), Next::Poll(until)),
                Poll::Ready(outcome) => self.go_on(outside, outcome)?,
            },
            Step::Exit => (Step::Exit, Next::Exit(Departure::Goodbye)),
        };
        self.step = step;
        Ok(next)
    }

    fn begin(&mut self, outside: &mut Outside) -> (Step, Next) {
        let (place, now) = ((self.key.id, self.record.len()), outside.now());
        if place.1 == CALLS && self.larger.is_some() {
            self.brings_larger = true;
            return (Step::Recover, GO_ON);
        }
        if place.1 == CALLS {
            outside.checker.outcomes[self.rank].has_succeeded = true;
            return self.close(outside);
        }
        let count = match outside.take_disruption(self.rank, place, false) {
            None => 1,
            Some(Disruption::Mismatch) => 2,
            Some(Disruption::Delay(length)) => return (Step::Begin, Next::Work(length)),
            Some(Disruption::Pause(length)) => return (Step::Pause(now + length), GO_ON),
            Some(Disruption::Close) => return self.close(outside),
            Some(Disruption::Abort) => {
                return self
                    .declare(outside, Fault::new(Cause::Aborted, vec![self.rank], "abort".into()));
            }
            Some(Disruption::Claim(precedence)) => {
                let claim = Claim::new([precedence, 0], "claim".into(), String::new());
                return (Step::Stop(self.member(outside).begin_stop(claim)), GO_ON);
            }
            Some(disruption) => return (Step::Begin, Next::Inject(disruption)),
        };
        let call = Call::new(Kind::AllGather).of(DType::U8, count).numbered(place.1);
        if self.member(outside).fault().is_some() {
            return (Step::Fail, GO_ON);
        }
        self.record.push(call, Caller::here());
        let mut member = self.member(outside);
        if member.is_alarmed()
            && let Err(symptom) = member.check_begin(call)
        {
            return (Step::Inquire(Inquiry::new(call, symptom)), GO_ON);
        }
        member.resume();

        let (peer, size) = (self.peer(), self.members.len());
        let calls = outside.calls.entry(place).or_insert_with(|| vec![None; size]);
        calls[peer] = Some(call);
        match calls.iter().all(Option::is_some) {
            true => outside.to_wake.extend(&*self.members),
            false => outside.to_wake.push(self.members[(peer + 1) % size]),
        }
        let disruption = outside.take_disruption(self.rank, place, true);
        (Step::Wait(call, None), disruption.map_or(GO_ON, Next::Inject))
    }

    fn wait(
        &mut self,
        outside: &mut Outside,
        call: Call,
        mut stall: Option<Stall>,
    ) -> (Step, Next) {
        let (members, network) = (self.members.clone(), &outside.network);
        let calls = &outside.calls[&(self.key.id, call.sequence())];
        let heard = |peer: usize| calls[peer].filter(|_| !network.is_cut(members[peer], self.rank));
        let peers = 0..members.len();
        if peers.clone().all(|peer| heard(peer) == Some(call)) {
            self.record.end(call);
            stall.inspect(|stall| self.member(outside).end_stall(stall));
            let work = between(&mut outside.network.random, millis(1), millis(100));
            return (Step::Begin, Next::Work(work));
        }

        let (awaited, symptom) = if outside.plan.is_ring {
            let peer = (self.peer() + members.len() - 1) % members.len();
            let rank = members[peer];
            let is_broken = network.has_ended(rank) && !network.is_cut(rank, self.rank);
            let symptom = match heard(peer) {
                Some(theirs) if theirs != call => Some(Symptom::Mismatch(rank, theirs)),
                _ => is_broken.then(|| Symptom::BrokenLink(rank, "closed".into())),
            };
            (vec![peer], symptom)
        } else {
            let absent = Vec::from_iter(peers.clone().filter(|&peer| heard(peer).is_none()));
            let odd = peers.filter(|_| absent.is_empty()).find(|&peer| calls[peer] != Some(call));
            let mismatch = odd.map(|peer| Symptom::Mismatch(members[peer], calls[peer].unwrap()));
            let is_absent = |rank: &usize| absent.iter().any(|&peer| members[peer] == *rank);
            let lost = self.member(outside).casualties().find(is_absent).map(Symptom::Absence);
            (absent, mismatch.or(lost))
        };
        let awaited = Vec::from_iter(awaited.into_iter().map(Awaited::Message));
        let limits = Limits { timeout: Some(outside.plan.timeout), longest_sleep: Duration::MAX };
        let mut member = self.member(outside);
        let checked = symptom.map_or(Ok(()), Err).and_then(|()| {
            let stall = stall.get_or_insert_with(|| member.begin_stall(limits));
            member.check_stall(stall, call, &awaited, limits)
        });
        match checked {
            Ok(sleep) => (Step::Wait(call, stall), Next::Sleep(sleep)),
            Err(symptom) => (Step::Inquire(Inquiry::new(call, symptom)), GO_ON),
        }
    }

    fn declare(&mut self, outside: &mut Outside, fault: Fault) -> (Step, Next) {
        match self.member(outside).declare(fault) {
            true => (Step::Declare, Next::Work(outside.network.delay())),
            false => (Step::Fail, GO_ON),
        }
    }

    fn go_on(
        &mut self,
        outside: &mut Outside,
        outcome: Result<Decision, Error>,
    ) -> Result<(Step, Next), Violation> {
        Ok(match outcome {
            Ok(decision) => {
                outside.checker.decide(self.key.id, decision.clone())?;
                let larger = self.larger.take_if(|_| decision.grows);
                self.brings_larger = false;
                self.close_larger(outside);
                // A program may keep its old group, or drop it.
                if outside.network.random.bool() {
                    self.close(outside);
                    self.membership.forget(self.key);
                }
                (self.key, self.record) = larger.unwrap_or_else(|| {
                    let (id, record) = (self.key.id + 1, Arc::new(Record::new()));
                    (self.membership.join(id, decision.survivors, record.clone()), record)
                });
                self.members = outside.checker.groups[&self.key.id].clone();
                (Step::Begin, GO_ON)
            }
            Err(Error::Excluded { survivors }) => {
                let decision = Decision { survivors: survivors.into(), grows: false };
                outside.checker.decide(self.key.id, decision)?;
                self.close(outside)
            }
            Err(Error::NoMajority { .. }) => match outside.network.random.u8(..8) {
                0 => self.close(outside),
                1 => (Step::Exit, Next::Exit(Departure::Died)),
                _ => (Step::Recover, Next::Work(outside.network.delay())),
            },
            Err(error) => panic!("{error}"),
        })
    }

    fn close_larger(&mut self, outside: &mut Outside) {
        if let Some((key, _)) = self.larger.take() {
            self.membership.member(outside.now(), key).unwrap().leave(true);
        }
    }

    /// Until the process ends, its control thread still answers.
    fn close(&mut self, outside: &mut Outside) -> (Step, Next) {
        let mut member = self.member(outside);
        member.conclude();
        member.leave(true);
        let last = self.larger.as_ref().map_or(self.key, |(key, _)| *key);
        self.close_larger(outside);
        outside.checker.outcomes[self.rank].closed = Some(last.id);
        (Step::Exit, Next::Work(between(&mut outside.network.random, millis(1), millis(4000))))
    }
}
