//! One group's handle on the state machine: its calls go in, and its errors come out.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, io};

use rankwise_transport::cipher;
use rankwise_transport::mesh::Control;

use super::error_log::ErrorLog;
use super::registry::{ALARMED, FAILED, Registry};
use crate::membership::{Awaited, Decision, Fault, Inquiry, Key, Member, Poll, Record, Symptom};
use crate::site::Caller;
use crate::{Call, Cause, Error, Failure, Options};

const HISTORY_CALLS: u64 = 32;
const JOINED: &str = "a group is forgotten only when its handle is dropped";

pub(crate) struct Health {
    pub(crate) id: u64,
    /// The world rank of each rank of the group.
    pub(crate) members: Arc<[usize]>,
    key: Key,
    news: Arc<AtomicU64>,
    pub(super) collectives: Arc<Record>,
    pub(super) messages: Record,
    /// The fault as first shown to this rank's user.
    failure: OnceLock<Arc<Failure>>,
    timeout: Timeout,
    /// Takes the place of `timeout` for collectives, unless it is zero.
    collective_timeout: Timeout,
    pub(super) control: Control,
    pub(super) registry: Arc<Registry>,
    pub(super) errors: Arc<ErrorLog>,
    /// How many failures the program had seen when a collective last succeeded.
    pub(super) failures_outlived: AtomicU64,
    /// Whether a stream has gone on after the group's failure.
    pub(super) has_spoiled_a_stream: AtomicBool,
    pub(super) interrupt: Option<fn() -> bool>,
    pub(super) standing_receives: bool,
}

/// In nanoseconds, with no lock, so that a forked child can read it. Over 584 years is for ever.
#[derive(Default)]
struct Timeout(AtomicU64);

impl Timeout {
    fn get(&self) -> Duration {
        match self.0.load(Ordering::Relaxed) {
            u64::MAX => Duration::MAX,
            nanos => Duration::from_nanos(nanos),
        }
    }

    fn set(&self, timeout: Duration) {
        self.0.store(timeout.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }
}

impl Health {
    pub(crate) fn new(
        id: u64,
        members: Arc<[usize]>,
        control: Control,
        registry: Arc<Registry>,
        errors: Arc<ErrorLog>,
        timeout: Duration,
        options: &Options,
    ) -> Arc<Self> {
        let record = Arc::new(Record::new());
        let (key, news) =
            registry.join(&control, id, members.clone(), record.clone(), errors.clone());
        let health = Arc::new(Self {
            id,
            members,
            key,
            news,
            collectives: record,
            messages: Record::new(),
            failure: OnceLock::new(),
            timeout: Timeout::default(),
            collective_timeout: Timeout::default(),
            control,
            registry,
            errors,
            failures_outlived: AtomicU64::new(0),
            has_spoiled_a_stream: AtomicBool::new(false),
            interrupt: options.interrupt,
            standing_receives: options.standing_receives,
        });
        health.set_timeout(timeout);
        health
    }

    /// Never inlined, to keep it out of the way of calls that go well.
    #[inline(never)]
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut Member<'_>) -> T) -> T {
        self.registry.with(|it, now| act(&mut it.member(now, self.key).expect(JOINED)))
    }

    pub(super) fn block_on<T>(&self, mut poll: impl FnMut(&mut Member<'_>) -> Poll<T>) -> T {
        self.registry.block_on(|it, now| poll(&mut it.member(now, self.key).expect(JOINED)))
    }

    /// This rank in the whole job.
    pub(crate) fn rank(&self) -> usize {
        self.control.rank()
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.get()
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.timeout.set(timeout);
    }

    pub(crate) fn set_collective_timeout(&self, timeout: Option<Duration>) {
        self.collective_timeout.set(timeout.unwrap_or_default());
    }

    pub(super) fn timeout_of(&self, call: Call) -> Duration {
        let special = self.collective_timeout.get();
        if call.is_collective() && !special.is_zero() { special } else { self.timeout() }
    }

    /// For how long the job has been paused, all told. That counts against no deadline.
    #[cfg(feature = "cuda")]
    pub(crate) fn paused_time(&self) -> Duration {
        self.with(|it| it.paused_time())
    }

    /// For each rank of the job, the number of its host.
    #[cfg(feature = "cuda")]
    pub(crate) fn hosts_of_job(&self) -> Vec<usize> {
        self.control.members().iter().map(|member| member.host).collect()
    }

    /// Waits until what this rank has told its peers has left the process.
    #[cfg(feature = "cuda")]
    pub(crate) fn flush(&self) {
        self.control.flush();
    }

    /// Adds a way to end a sleep, to be used whenever there is news.
    pub(crate) fn on_news(&self, waker: impl Fn() + Send + Sync + 'static) {
        self.registry.add_waker(self.key, Arc::new(waker));
    }

    /// A number that changes before wakers are used.
    pub(crate) fn news(&self) -> u64 {
        self.news.load(Ordering::SeqCst)
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.news.load(Ordering::Relaxed) & FAILED != 0
    }

    /// Whether any member has gone, or the group is failing.
    #[inline]
    pub(crate) fn is_alarmed(&self) -> bool {
        self.news.load(Ordering::Relaxed) & ALARMED != 0
    }

    /// Records a collective that has the next number. The caller holds the group's engine.
    #[inline]
    pub(crate) fn begin(&self, call: Call, caller: Caller) -> Result<(), Error> {
        if self.has_failed() {
            return Err(self.error(Some(call)));
        }
        self.collectives.push(call, caller);
        self.registry.last_caller.set(caller);
        if self.is_alarmed() {
            self.check(call, |it| it.check_begin(call))?;
        }
        self.resume();
        Ok(())
    }

    /// The number of the group's next collective.
    #[inline]
    pub(crate) fn next_sequence(&self) -> u64 {
        self.collectives.len()
    }

    #[inline]
    pub(crate) fn end(&self, call: Call) {
        self.collectives.end(call);
        self.note_success();
    }

    /// Numbers and records a send or a receive. The caller holds the group's mailbox, and has
    /// [entered](Caller::enter) the user's line.
    #[inline]
    pub(crate) fn begin_message(&self, call: Call) -> Call {
        let call = call.numbered(self.collectives.len().saturating_sub(1));
        let caller = Caller::here();
        self.messages.push(call, caller);
        self.registry.last_caller.set(caller);
        let peer = self.members.get(call.peer());
        peer.inspect(|&&peer| self.registry.activity.note_message(peer > self.rank()));
        self.resume();
        call
    }

    #[inline]
    fn resume(&self) {
        if self.registry.is_halted() {
            self.with(|it| it.resume());
            // Or a death just after it would be blamed on the earlier failure.
            self.control.flush();
        }
    }

    pub(crate) fn history(&self) -> Vec<Call> {
        let mut calls = self.collectives.up_to(u64::MAX, HISTORY_CALLS);
        calls.retain(|call| call.sequence() > 0);
        calls.extend(self.messages.up_to(u64::MAX, HISTORY_CALLS));
        calls.sort_by_key(Call::sequence);
        calls.split_off(calls.len().saturating_sub(HISTORY_CALLS as usize))
    }

    /// The error of a group that has failed, or else [`Error::Closed`].
    #[cold]
    pub(crate) fn error(&self, during: Option<Call>) -> Error {
        if let Some(failure) = self.failure.get() {
            return Error::Failed(failure.clone());
        }
        let Some(Fault { cause, ranks, account, calls, stacks }) = self.with(|it| it.halt()) else {
            return Error::Closed;
        };
        // Once the error shows, the process may end.
        self.control.flush();
        let member = &self.control.members()[ranks[0]];
        let (host, pid) = (member.host_name.clone(), member.pid);
        let (witness, operation, history) = (self.rank(), during, self.history());
        let stacks = self.with(|it| stacks.iter().map(|&key| (key.rank, it.stack(key))).collect());
        let failure = Failure {
            cause,
            ranks,
            account,
            host,
            pid,
            witness,
            operation,
            history,
            calls,
            stacks,
        };
        Error::Failed(self.failure.get_or_init(|| Arc::new(failure)).clone())
    }

    pub(super) fn declare(&self, fault: Fault) {
        self.registry.declare(self.key, fault);
    }

    /// From now on, either group fails when the other does. Every member must call this.
    pub(crate) fn pair_with(&self, twin: &Self) {
        self.registry.pair(self.key, twin.key);
    }

    /// Fails the group for an `action` of this rank.
    pub(crate) fn blame_self(&self, cause: Cause, action: impl fmt::Display) {
        let rank = self.rank();
        self.declare(Fault::new(cause, vec![rank], format!("rank {rank} {action}")));
    }

    /// Fails the group for an `action` of this rank, or for the earlier fault that it may react to.
    pub(crate) fn abandon(&self, action: &str) {
        self.declare(self.with(|it| it.blame_reaction(action)));
    }

    /// Passes this group's fault, if it has one, to the group `id`, which this rank will never join.
    pub(crate) fn fail_subgroup(&self, id: u64) {
        if self.has_failed() {
            self.with(|it| it.fail_subgroup(id));
            self.control.flush();
        }
    }

    /// Finds the cause of a symptom, fails the group for it, and returns the group's error.
    #[cold]
    pub(super) fn diagnose(&self, call: Call, symptom: Symptom) -> Error {
        let mut inquiry = Inquiry::new(call, symptom);
        self.declare(self.block_on(|it| it.poll_inquiry(&mut inquiry)));
        self.error(Some(call))
    }

    #[cold]
    pub(super) fn check<T>(
        &self,
        call: Call,
        check: impl FnOnce(&mut Member<'_>) -> Result<T, Symptom>,
    ) -> Result<T, Error> {
        self.with(check).map_err(|symptom| self.diagnose(call, symptom))
    }

    /// Whether `peer` has gone without closing the group.
    pub(crate) fn has_lost(&self, peer: usize) -> bool {
        self.is_alarmed() && self.with(|it| it.casualties().any(|rank| rank == self.members[peer]))
    }

    /// Refuses a send to a rank that will never take it.
    pub(crate) fn check_target(&self, peer: usize, call: Call) -> Result<(), Error> {
        let rank = self.members[peer];
        self.check(call, |it| if it.is_out(rank) { Err(Symptom::Absence(rank)) } else { Ok(()) })
    }

    /// Fails if a rank's going ends a wait that has been stalled `since`. Otherwise says how soon one will.
    pub(crate) fn check_absences(
        &self,
        call: Call,
        awaited: &[Awaited],
        since: Instant,
    ) -> Result<Duration, Error> {
        self.check(call, |it| it.check_absences(call, awaited, since))
    }

    /// Blames the world rank `rank`, which has gone, or whoever went first without closing.
    pub(crate) fn blame_absence(&self, rank: usize, call: Call) -> Error {
        self.diagnose(call, Symptom::Absence(rank))
    }

    /// Explains why the link to `peer` broke.
    #[cold]
    pub(crate) fn link_lost(&self, peer: usize, reason: &io::Error, call: Call) -> Error {
        let symptom = match cipher::Error::of(reason) {
            Some(cipher::Error::Tampered) => Symptom::Tampering(self.members[peer]),
            _ => Symptom::BrokenLink(self.members[peer], reason.to_string()),
        };
        self.diagnose(call, symptom)
    }

    /// Explains why `peer` sent `theirs` where this rank expected `call`.
    #[cold]
    pub(crate) fn disagreement(&self, call: Call, peer: usize, theirs: Call) -> Error {
        self.diagnose(call, Symptom::Mismatch(self.members[peer], theirs))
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
        let fault = Fault::new(Cause::Mismatch, vec![sender, self.rank()], account);
        self.diagnose(call, Symptom::Counts(fault))
    }

    /// Agrees with the other members on who goes on. Waits up to `patience` for those that may
    /// still come.
    pub(crate) fn agree(&self, patience: Duration, brings_larger: bool) -> Result<Decision, Error> {
        let mut shrink = self.with(|it| it.begin_shrink(patience, brings_larger));
        match self.block_on(|it| it.poll_shrink(&mut shrink)) {
            Err(Error::Closed) => Err(self.error(None)),
            result => result,
        }
    }

    pub(crate) fn interrupt_shrink(&self) {
        self.with(|it| it.interrupt_shrink());
    }

    /// The group's failure, for the last time: what is heard from here on is no concern of this rank.
    pub(crate) fn conclude(&self) -> Result<(), Error> {
        self.with(|it| it.conclude());
        if self.has_failed() { Err(self.error(None)) } else { Ok(()) }
    }

    /// Tells the others that this rank makes no more calls, and whether it is `done` delivering.
    pub(crate) fn leave(&self, done: bool) {
        self.with(|it| it.leave(done));
        self.control.flush();
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        self.registry.forget(self.key);
    }
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Health")
            .field("id", &self.id)
            .field("failed", &self.has_failed())
            .finish_non_exhaustive()
    }
}
