//! The lock around a rank's state machine, and what joins that to the clock, the control channel
//! and the threads that wait.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use rankwise_transport::mesh::{Control, Departure, Observer};

use super::activity::Activity;
use super::error_log::ErrorLog;
use crate::lock;
use crate::membership::{Fault, Key, Membership, Notice, Output, Poll, Record, Roster};
use crate::site::{self, AtomicCaller};

// A group's news is one word: these two flags, and above them a count of its changes.
pub(super) const FAILED: u64 = 1;
pub(super) const ALARMED: u64 = 2;
const CHANGE: u64 = 4;

type Waker = Arc<dyn Fn() + Send + Sync>;

/// Where the outputs about one group go.
struct Subscriber {
    news: Arc<AtomicU64>,
    wakers: Vec<Waker>,
    errors: Arc<ErrorLog>,
    /// The groups that fail with it.
    twins: Vec<Key>,
}

struct State {
    membership: Membership,
    subscribers: BTreeMap<Key, Subscriber>,
}

/// The control channel, which is made after its observer. Every group and every notice brings it.
#[derive(Clone, Default)]
struct Channel(Arc<OnceLock<Control>>);

impl Channel {
    fn set(&self, control: &Control) {
        self.0.get_or_init(|| control.clone());
    }

    fn get(&self) -> &Control {
        self.0.get().expect("only a group or a notice leads here")
    }
}

impl Roster for Channel {
    fn rank(&self) -> usize {
        self.get().rank()
    }

    fn size(&self) -> usize {
        self.get().members().len()
    }

    fn host(&self, rank: usize) -> (usize, &str) {
        let member = &self.get().members()[rank];
        (member.host, &member.host_name)
    }

    fn obstacle(&self, rank: usize) -> Option<String> {
        self.get().obstacle(rank)
    }
}

/// One for all groups of a job.
pub(crate) struct Registry {
    channel: Channel,
    state: Mutex<State>,
    /// For the threads that poll.
    changed: Condvar,
    is_halted: AtomicBool,
    pub(crate) activity: Activity,
    /// Of this rank's latest call, in any group.
    pub(super) last_caller: AtomicCaller,
    /// Why this rank has been asked to end the job.
    pub(super) reason_to_end: OnceLock<String>,
}

impl Default for Registry {
    fn default() -> Self {
        let (channel, changed, is_halted): (Channel, _, _) = Default::default();
        let membership = Membership::new(Box::new(channel.clone()));
        let state = Mutex::new(State { membership, subscribers: BTreeMap::new() });
        let (activity, last_caller, reason_to_end) = Default::default();
        Self { channel, state, changed, is_halted, activity, last_caller, reason_to_end }
    }
}

impl Registry {
    /// Enters a group, and returns its key and its news.
    pub(super) fn join(
        &self,
        control: &Control,
        id: u64,
        members: Arc<[usize]>,
        record: Arc<Record>,
        errors: Arc<ErrorLog>,
    ) -> (Key, Arc<AtomicU64>) {
        self.channel.set(control);
        let (mut state, news) = (lock(&self.state), Arc::<AtomicU64>::default());
        let key = state.membership.join(id, members, record);
        let (wakers, twins) = Default::default();
        state.subscribers.insert(key, Subscriber { news: news.clone(), wakers, errors, twins });
        self.dispatch(state);
        (key, news)
    }

    pub(super) fn forget(&self, key: Key) {
        let mut state = lock(&self.state);
        state.membership.forget(key);
        let subscriber = state.subscribers.remove(&key);
        // In this order, since a waker may own anything.
        drop((state, subscriber));
    }

    pub(super) fn add_waker(&self, key: Key, waker: Waker) {
        lock(&self.state).subscribers.entry(key).and_modify(|it| it.wakers.push(waker));
    }

    /// Has each of two groups fail with the other.
    pub(super) fn pair(&self, first: Key, second: Key) {
        let (mut state, now) = (lock(&self.state), Instant::now());
        for (key, twin) in [(first, second), (second, first)] {
            state.subscribers.entry(key).and_modify(|it| it.twins.push(twin));
            let fault = state.membership.member(now, key).and_then(|it| it.fault().cloned());
            if let Some((mut twin, fault)) = state.membership.member(now, twin).zip(fault) {
                twin.accept(fault);
            }
        }
        self.dispatch(state);
    }

    #[inline]
    pub(super) fn is_halted(&self) -> bool {
        self.is_halted.load(Ordering::Relaxed)
    }

    /// Where this rank's program is, as printable lines. It takes no lock, and gives up after 250 ms.
    pub(crate) fn stack(&self) -> String {
        site::stack(self.last_caller.get())
    }

    /// Gives the state machine an input or asks it a question, and carries out what follows.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut Membership, Instant) -> T) -> T {
        let mut state = lock(&self.state);
        let result = act(&mut state.membership, Instant::now());
        self.dispatch(state);
        result
    }

    /// Polls after every input and at every time asked for, until there is a result.
    pub(super) fn block_on<T>(
        &self,
        mut poll: impl FnMut(&mut Membership, Instant) -> Poll<T>,
    ) -> T {
        let mut state = lock(&self.state);
        loop {
            let now = Instant::now();
            state = match poll(&mut state.membership, now) {
                Poll::Ready(result) => {
                    self.dispatch(state);
                    return result;
                }
                Poll::Pending(_) if state.membership.has_output() => {
                    self.dispatch(state);
                    lock(&self.state)
                }
                Poll::Pending(until) => {
                    let waited = self.changed.wait_timeout(state, until - now);
                    waited.unwrap_or_else(PoisonError::into_inner).0
                }
            };
        }
    }

    /// Fails a group, unless it has failed, is closed or is gone. Not for the control thread.
    pub(super) fn declare(&self, key: Key, fault: Fault) {
        if self.with(|it, now| it.member(now, key).is_some_and(|mut it| it.declare(fault))) {
            self.channel.get().flush();
            self.with(|it, now| it.member(now, key).map(|mut it| it.handle_declared()));
        }
    }

    /// Fails and leaves every group, once the control channel is severed.
    pub(crate) fn die(&self) {
        let rank = self.channel.rank();
        let fault = Fault::new(crate::Cause::Died, vec![rank], format!("rank {rank} was killed"));
        let keys = Vec::from_iter(lock(&self.state).subscribers.keys().copied());
        for key in keys {
            self.with(|it, now| it.member(now, key).map(|mut it| it.leave(true)));
            self.declare(key, fault.clone());
        }
    }

    /// Carries out the outputs and unlocks. Notices are sent under the lock, which keeps their
    /// order. Wakers, the logger and the interpreter are others' code, and run after it.
    fn dispatch(&self, mut guard: MutexGuard<'_, State>) {
        let State { membership, subscribers } = &mut *guard;
        if self.is_halted() != membership.is_halted() {
            self.is_halted.store(membership.is_halted(), Ordering::Relaxed);
        }
        let (mut changes, mut warnings) = (BTreeMap::new(), Vec::new());
        let mut stacks_wanted = Vec::new();
        while membership.has_output() {
            while let Some(output) = membership.poll_output() {
                match output {
                    Output::Send(rank, id, notice) => {
                        self.channel.get().send(rank, notice.encode(id))
                    }
                    Output::Broadcast(id, notice) => {
                        self.channel.get().broadcast(notice.encode(id))
                    }
                    Output::Failed(key, fault) => {
                        subscribers[&key].errors.enter_failure(key.id, &fault);
                        // Every rank does this, so nobody needs telling.
                        for &twin in &subscribers[&key].twins {
                            if let Some(mut twin) = membership.member(Instant::now(), twin) {
                                twin.accept(fault.clone());
                            }
                        }
                    }
                    Output::Changed(key) => {
                        _ = changes.insert(key, subscribers[&key].wakers.clone())
                    }
                    Output::StackWanted(id) => stacks_wanted.push(id),
                    Output::Warning(warning) => warnings.push(warning),
                }
            }
            // Only now does a fault show, since a thread that sees it may end the process.
            for key in changes.keys() {
                let Some(mut member) = membership.member(Instant::now(), *key) else { continue };
                let failed = if member.fault().is_some() { FAILED } else { 0 };
                let alarmed = if member.is_alarmed() { ALARMED } else { 0 };
                let news = &subscribers[key].news;
                let count = news.load(Ordering::Relaxed) / CHANGE + 1;
                news.store((count * CHANGE) | failed | alarmed, Ordering::SeqCst);
                fence(Ordering::SeqCst);
                member.refresh_census();
            }
        }
        drop(guard);
        if !changes.is_empty() {
            self.changed.notify_all();
        }
        changes.values().flatten().for_each(|wake| wake());
        warnings.iter().for_each(|warning| crate::warn(format_args!("{warning}")));
        for id in stacks_wanted {
            let stack = self.stack();
            self.observe(|it, now| it.share_stack(now, id, stack));
        }
    }

    /// Any input from the control channel may be what a poll waits for.
    fn observe(&self, input: impl FnOnce(&mut Membership, Instant)) {
        self.with(input);
        self.changed.notify_all();
    }
}

impl Observer for Registry {
    fn message(&self, control: &Control, origin: usize, bytes: &[u8]) {
        self.channel.set(control);
        match Notice::decode(bytes, control.members().len()) {
            Some((id, notice)) => self.observe(|it, now| it.handle_notice(now, origin, id, notice)),
            None => log::warn!("rank {origin} sent a malformed notice"),
        }
    }

    fn departure(&self, rank: usize, how: Departure) {
        self.observe(|it, now| it.handle_departure(now, rank, how));
    }

    fn comeback(&self, rank: usize) {
        self.observe(|it, _| it.handle_comeback(rank));
    }

    fn tampering(&self, control: &Control, from: usize, to: usize) {
        self.channel.set(control);
        self.observe(|it, now| it.handle_tampering(now, from, to));
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}
