//! Whether a group is well, and if not, whose fault that is.
//!
//! The control thread only files what it hears and answers questions. A thread that waits draws the
//! conclusions, and the first conclusion is broadcast so that everyone tells the same story.
//! Ranks in this module are world ranks, unless named `peer`.

mod absence;
mod agreement;
mod brake;
mod inquiry;
mod lease;
mod ledger;
mod notice;
mod record;
mod registry;
mod unseen;
mod verdict;
mod wait;

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use agreement::Agreement;
pub use brake::{Brake, Claim};
pub(crate) use ledger::{Ledger, Receipt, report_missing};
pub(crate) use notice::Fault;
use notice::{Notice, STATUS_CALLS, Status};
use rankwise_transport::mesh::{Control, Departure};
use record::Record;
pub(crate) use registry::Registry;
pub(crate) use wait::{Awaited, Pace, Wait};

use crate::{Call, Cause, Error, Failure, Options, lock};

const HISTORY_CALLS: u64 = 32;

#[derive(Debug)]
struct Leaver {
    status: Status,
    done: bool,
    at: Instant,
}

#[derive(Debug, Default)]
struct State {
    fault: Option<Fault>,
    /// The first fault that this rank found, which is on its way to becoming `fault`.
    declared: Option<Fault>,
    /// The fault as first shown to this rank's user.
    failure: Option<Arc<Failure>>,
    leavers: HashMap<usize, Leaver>,
    /// The members whose process is out of reach, in the order that this became known.
    departures: Vec<(usize, Departure, Instant)>,
    reports: HashMap<usize, Status>,
    /// The collective that a census is about, and the answers.
    focus: Option<u64>,
    census: HashMap<usize, Status>,
    agreement: Agreement,
    claims: HashMap<usize, Claim>,
    /// This rank has closed the group, and has had its last word on it.
    is_concluded: bool,
}

pub(crate) struct Health {
    pub(crate) id: u64,
    /// The world rank of each rank of the group.
    pub(crate) members: Arc<[usize]>,
    control: Control,
    registry: Arc<Registry>,
    ledger: Arc<Ledger>,
    /// How many failures the program had seen when a collective last succeeded.
    failures_outlived: AtomicU64,
    timeout: Mutex<Duration>,
    /// Takes the place of `timeout` for collectives.
    collective_timeout: Mutex<Option<Duration>>,
    interrupt: Option<fn() -> bool>,
    standing_receives: bool,
    /// Set for good once there is anything in `state` that a new call must look at.
    alarm: AtomicBool,
    failed: AtomicBool,
    /// Counts changes to `state`.
    news: AtomicU64,
    collectives: Record,
    messages: Record,
    ended: AtomicU64,
    state: Mutex<State>,
    changed: Condvar,
    wakers: Mutex<Vec<Box<dyn Fn() + Send + Sync>>>,
}

impl Health {
    pub(crate) fn new(
        id: u64,
        members: Arc<[usize]>,
        control: Control,
        registry: Arc<Registry>,
        ledger: Arc<Ledger>,
        timeout: Duration,
        options: &Options,
    ) -> Arc<Self> {
        let health = Arc::new(Self {
            id,
            members,
            control,
            registry,
            ledger,
            failures_outlived: AtomicU64::new(0),
            timeout: Mutex::new(timeout),
            collective_timeout: Mutex::new(None),
            interrupt: options.interrupt,
            standing_receives: options.standing_receives,
            alarm: AtomicBool::new(false),
            failed: AtomicBool::new(false),
            news: AtomicU64::new(0),
            collectives: Record::new(),
            messages: Record::new(),
            ended: AtomicU64::new(0),
            state: Mutex::default(),
            changed: Condvar::new(),
            wakers: Mutex::default(),
        });
        health.registry.add(&health);
        health
    }

    pub(crate) fn rank(&self) -> usize {
        self.control.rank()
    }

    pub(crate) fn timeout(&self) -> Duration {
        *lock(&self.timeout)
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        *lock(&self.timeout) = timeout;
    }

    pub(crate) fn set_collective_timeout(&self, timeout: Option<Duration>) {
        *lock(&self.collective_timeout) = timeout;
    }

    fn timeout_of(&self, call: Call) -> Duration {
        let special = lock(&self.collective_timeout).filter(|_| call.is_collective());
        special.unwrap_or_else(|| self.timeout())
    }

    /// For how long the job has been paused, all told. That counts against no deadline.
    pub(crate) fn paused_time(&self) -> Duration {
        self.registry.paused_time()
    }

    /// Adds a way to end a sleep, to be used whenever there is news.
    pub(crate) fn on_news(&self, waker: impl Fn() + Send + Sync + 'static) {
        lock(&self.wakers).push(Box::new(waker));
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// A number that changes before wakers are used.
    pub(crate) fn news(&self) -> u64 {
        self.news.load(Ordering::SeqCst)
    }

    /// Whether any member has gone, or the group is failing.
    #[inline]
    pub(crate) fn is_alarmed(&self) -> bool {
        self.alarm.load(Ordering::Relaxed)
    }

    /// Numbers and records a collective. The caller holds the group's engine.
    #[inline]
    pub(crate) fn begin(&self, call: Call) -> Result<Call, Error> {
        let call = call.numbered(self.collectives.len());
        if self.has_failed() {
            return Err(self.error(Some(call)));
        }
        self.collectives.push(call);
        if self.is_alarmed() {
            self.inspect_before(call)?;
        }
        self.resume();
        Ok(call)
    }

    #[inline]
    pub(crate) fn end(&self, call: Call) {
        self.ended.store(call.sequence() + 1, Ordering::Relaxed);
        self.note_success();
    }

    /// Numbers and records a send or a receive. The caller holds the group's mailbox.
    #[inline]
    pub(crate) fn begin_message(&self, call: Call) -> Call {
        let call = call.numbered(self.collectives.len().saturating_sub(1));
        self.messages.push(call);
        self.resume();
        call
    }

    /// Fails the group, unless it has failed already, and returns its error.
    #[cold]
    pub(crate) fn fail(&self, fault: Fault, during: Option<Call>) -> Error {
        self.declare(fault);
        self.error(during)
    }

    /// Fails the group for what this rank did, which `deed` tells.
    pub(crate) fn confess(&self, cause: Cause, deed: impl fmt::Display) {
        self.declare(Fault::new(cause, vec![self.rank()], format!("rank {} {deed}", self.rank())));
    }

    fn declare(&self, fault: Fault) {
        if self.has_failed() || self.state().is_concluded {
            return;
        }
        // Peers may react before it shows here, and another thread must not blame them for that.
        let fault = self.state().declared.get_or_insert(fault).clone();
        // Sent first: once the fault shows, another thread may end the process.
        self.broadcast(&Notice::Failed(fault.clone()));
        self.control.flush();
        self.update(|state| {
            state.fault.get_or_insert(fault);
        });
    }

    /// The error of a group that has failed, or else [`Error::Closed`].
    #[cold]
    pub(crate) fn error(&self, during: Option<Call>) -> Error {
        self.halt();
        let mut state = self.state();
        let Some(Fault { cause, ranks, account }) = state.fault.clone() else {
            return Error::Closed;
        };
        let failure = state.failure.get_or_insert_with(|| {
            let member = &self.control.members()[ranks[0]];
            let (host, pid) = (member.host_name.clone(), member.pid);
            let (witness, history) = (self.rank(), self.history());
            Arc::new(Failure {
                cause,
                ranks,
                account,
                host,
                pid,
                witness,
                operation: during,
                history,
            })
        });
        Error::Failed(failure.clone())
    }

    pub(crate) fn history(&self) -> Vec<Call> {
        let mut calls = self.collectives.up_to(u64::MAX, HISTORY_CALLS);
        calls.retain(|call| call.sequence() > 0);
        calls.extend(self.messages.up_to(u64::MAX, HISTORY_CALLS));
        calls.sort_by_key(Call::sequence);
        calls.split_off(calls.len().saturating_sub(HISTORY_CALLS as usize))
    }

    /// Tells the others that this rank makes no more calls, and whether it is `done` delivering.
    pub(crate) fn leave(&self, done: bool) {
        self.broadcast(&Notice::Leaving { status: self.status(u64::MAX), done });
        self.control.flush();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Changes the state and wakes every thread that waits on the group.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        let failed = state.fault.is_some();
        // Before the fault shows, since a thread that sees it may end the process.
        if let Some(fault) = &state.fault
            && !self.has_failed()
            && !state.is_concluded
        {
            self.ledger.enter_failure(self.id, fault);
        }
        let someone_gone = !state.leavers.is_empty() || !state.departures.is_empty();
        self.failed.store(failed, Ordering::SeqCst);
        self.alarm.store(failed || someone_gone || state.focus.is_some(), Ordering::SeqCst);
        self.news.fetch_add(1, Ordering::SeqCst);
        drop(state);
        self.changed.notify_all();
        lock(&self.wakers).iter().for_each(|wake| wake());
        result
    }

    /// Waits up to `limit` for the state to become `ready`, and returns it either way.
    fn wait_for(
        &self,
        limit: Duration,
        mut ready: impl FnMut(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.state(), limit, |state| !ready(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn broadcast(&self, notice: &Notice) {
        self.control.broadcast(notice.encode(self.id));
    }

    fn send(&self, rank: usize, notice: &Notice) {
        self.control.send(rank, notice.encode(self.id));
    }

    fn status(&self, focus: u64) -> Status {
        Status {
            ended: self.ended.load(Ordering::Relaxed),
            begun: self.collectives.len(),
            calls: self.collectives.up_to(focus.saturating_add(1), STATUS_CALLS),
            awaits: self.registry.awaits(),
        }
    }

    fn answer_probe(&self, origin: usize, focus: u64) {
        let fault = self.state().fault.clone();
        self.send(
            origin,
            &fault.map_or_else(|| Notice::Report(self.status(focus)), Notice::Failed),
        );
    }

    /// Files a notice. This must not use the registry, which may be locked.
    fn take_notice(&self, origin: usize, notice: Notice) {
        match notice {
            Notice::Census { status, .. } => self.take_status(origin, status, |it| &mut it.census),
            _ if !self.members.contains(&origin) => {}
            Notice::Probe { .. } | Notice::Pause { .. } | Notice::Halt(_) => {}
            Notice::Claim(claim) => drop(self.state().claims.insert(origin, claim)),
            Notice::Report(status) => self.take_status(origin, status, |it| &mut it.reports),
            Notice::Failed(fault) => self.update(|state| {
                state.fault.get_or_insert(fault);
            }),
            Notice::Leaving { status, done } => self.update(|state| {
                let done = done || state.leavers.get(&origin).is_some_and(|leaver| leaver.done);
                state.leavers.insert(origin, Leaver { status, done, at: Instant::now() });
            }),
            Notice::Vote(vote) => self.take_vote(origin, vote),
        }
    }

    /// Waking one rank of an arena wakes them all, so a status that changes nothing for a waiter,
    /// which is nearly every one, reaches only the threads that have asked.
    fn take_status(
        &self,
        origin: usize,
        status: Status,
        file: fn(&mut State) -> &mut HashMap<usize, Status>,
    ) {
        let is_news = self.dissent_in(&status).is_some();
        file(&mut self.state()).insert(origin, status);
        if is_news { self.update(|_| ()) } else { self.changed.notify_all() }
    }

    /// The first of a peer's calls that differs from this rank's.
    fn dissent_in(&self, status: &Status) -> Option<Call> {
        let differs = |theirs: &Call| {
            self.collectives.get(theirs.sequence()).is_some_and(|ours| ours != *theirs)
        };
        status.calls.iter().copied().find(differs)
    }

    fn take_departure(&self, rank: usize, how: Departure) {
        if self.members.contains(&rank) {
            self.update(|state| {
                match state.departures.iter_mut().find(|(known, ..)| *known == rank) {
                    Some((_, known, _)) => *known = how,
                    None => state.departures.push((rank, how, Instant::now())),
                }
            });
        }
    }
}

impl State {
    fn has_departed(&self, rank: usize) -> bool {
        self.departures.iter().any(|(departed, ..)| *departed == rank)
    }

    /// The members that went without closing the group.
    fn casualties(&self) -> impl Iterator<Item = &(usize, Departure, Instant)> {
        self.departures
            .iter()
            .filter(|(rank, ..)| !self.leavers.get(rank).is_some_and(|leaver| leaver.done))
    }

    /// Everything heard of where ranks are. A rank may appear more than once.
    fn statuses(&self) -> impl Iterator<Item = (usize, &Status)> {
        let leavers = self.leavers.iter().map(|(rank, leaver)| (rank, &leaver.status));
        self.reports.iter().chain(&self.census).chain(leavers).map(|(rank, status)| (*rank, status))
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        self.registry.remove(self.id);
    }
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Health")
            .field("id", &self.id)
            .field("failed", &self.failed)
            .finish_non_exhaustive()
    }
}
