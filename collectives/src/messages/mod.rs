//! A group's sends and receives: how they start, and how the group is rid of them at the end.

mod deadline;
mod device;
mod drive;
mod payload;
mod short_cut;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};

use device::Relay;
use payload::{Finish, Outcome, Payload};
use rankwise_devices::{Buffer, BufferMut, View, ViewMut};
use rankwise_transport::mailbox::{MAX_PENDING, Mailbox, Ticket};
use rankwise_transport::mesh::{Channel, ChannelWaker, Sleeper};

use crate::health::{Health, Pace};
use crate::job::Job;
use crate::kind::Kind;
use crate::progress::{AbortOnPanic, ProgressThread};
use crate::trace::{self, Trace};
use crate::work::{Driver, Slot, Stage, Work};
use crate::{ArgumentError, Call, Cause, Error, Received, lock};

type Guard<'a> = MutexGuard<'a, State>;

#[derive(Clone, Copy, Debug)]
enum Request {
    Send { to: usize, tag: u64 },
    Receive { from: Option<usize>, tag: u64 },
}

impl Request {
    fn call(self) -> Call {
        match self {
            Self::Send { to, tag } => Call::new(Kind::Send).addressed(Some(to), tag),
            Self::Receive { from, tag } => Call::new(Kind::Recv).addressed(from, tag),
        }
    }
}

#[derive(Debug)]
struct State {
    /// `None` once the group has failed or closed.
    mailbox: Option<Mailbox<Payload, Payload>>,
    /// The outcomes that blocking callers have yet to pick up.
    returned: Vec<(Ticket, Outcome)>,
    /// The asynchronous operations under way.
    unattended: BTreeMap<Ticket, Call>,
    /// The latest send, to name when all that is left is copies of messages.
    last_send: Call,
    /// Who sleeps on the channel, and how many others sleep until that one has news.
    sleeping: Option<Pace>,
    followers: usize,
    /// `None` once the group has closed.
    job: Option<Arc<Job>>,
}

impl State {
    /// Whether there is anything that would not advance without the progress thread.
    fn needs_thread(&self) -> bool {
        !self.unattended.is_empty() || self.mailbox.as_ref().is_some_and(Mailbox::has_output)
    }

    fn trace(&self) -> Option<&Trace> {
        self.job.as_ref()?.trace.as_ref()
    }
}

#[derive(Debug)]
pub(crate) struct Messages {
    health: Arc<Health>,
    pace: Pace,
    state: Mutex<State>,
    changed: Condvar,
    sleeper: Mutex<Sleeper>,
    waker: ChannelWaker,
    thread: ProgressThread,
    stopping: AtomicBool,
    relay: Relay,
}

impl Messages {
    pub(crate) fn new(
        job: Arc<Job>,
        health: Arc<Health>,
        (channel, sleeper): (Channel, Sleeper),
    ) -> Arc<Self> {
        let (waker, on_news) = (channel.waker(), channel.waker());
        health.on_news(move || on_news.wake());
        let pace = job.pace();
        let state = Mutex::new(State {
            mailbox: Some(Mailbox::new(channel)),
            returned: Vec::new(),
            unattended: BTreeMap::new(),
            last_send: Call::new(Kind::Send),
            sleeping: None,
            followers: 0,
            job: Some(job),
        });
        let (changed, thread, stopping) = Default::default();
        Arc::new(Self {
            health,
            pace,
            state,
            changed,
            sleeper: Mutex::new(sleeper),
            waker,
            thread,
            stopping,
            relay: Relay::new(),
        })
    }

    #[allow(unsafe_code)]
    pub(crate) fn send(self: &Arc<Self>, data: View<'_>, to: usize, tag: u64) -> Result<(), Error> {
        self.relay.wait_for_sends();
        if self.try_send(data, to, tag) {
            return Ok(());
        }
        let request = Request::Send { to, tag };
        // SAFETY: `complete` neither returns nor unwinds while the payload exists.
        self.complete(request, unsafe { Payload::reading(data, request.call()) }).map(drop)
    }

    #[allow(unsafe_code)]
    pub(crate) fn recv(
        self: &Arc<Self>,
        mut data: ViewMut<'_>,
        from: Option<usize>,
        tag: u64,
    ) -> Outcome {
        if let Some(received) = from.and_then(|from| self.try_recv(&mut data, from, tag)) {
            return Ok(received);
        }
        let request = Request::Receive { from, tag };
        // SAFETY: as in `send`.
        self.complete(request, unsafe { Payload::writing(data, request.call()) })
    }

    pub(crate) fn start_send<B: Buffer + Send + 'static>(
        self: &Arc<Self>,
        data: B,
        to: usize,
        tag: u64,
    ) -> Work<B> {
        let (request, slot) = (Request::Send { to, tag }, Slot::new());
        let work = Work::new(slot.clone(), self.driver());
        let finish = move |data, outcome: Outcome, health: &Health| match outcome {
            Ok(_) => slot.fill(data),
            Err(error) => slot.fail(error, data, health),
        };
        self.start_behind_held_sends(request, Payload::owning(data, request.call(), finish));
        work
    }

    pub(crate) fn start_recv<B: BufferMut + Send + 'static>(
        self: &Arc<Self>,
        data: B,
        from: Option<usize>,
        tag: u64,
    ) -> Work<(B, Received), B> {
        let (request, slot) = (Request::Receive { from, tag }, Slot::new());
        let work = Work::new(slot.clone(), self.driver());
        let finish = move |data, outcome: Outcome, health: &Health| match outcome {
            Ok(received) => slot.fill((data, received)),
            Err(error) => slot.fail(error, data, health),
        };
        self.start(request, Payload::owning_mut(data, request.call(), finish));
        work
    }

    fn driver(self: &Arc<Self>) -> Weak<dyn Driver> {
        Arc::<Self>::downgrade(self)
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    fn check(&self, request: Request, call: Call) -> Result<(), Error> {
        let size = self.health.members.len();
        let out_of_range =
            |role, rank| Err(ArgumentError::RankOutOfRange { role, rank, size }.into());
        match request {
            _ if self.health.has_failed() => Err(self.health.error(Some(call))),
            Request::Send { to, .. } if to >= size => out_of_range("destination", to),
            Request::Receive { from: Some(from), .. } if from >= size => {
                out_of_range("source", from)
            }
            Request::Send { to, .. } if self.health.is_alarmed() => {
                self.health.check_target(to, call)
            }
            _ => Ok(()),
        }
    }

    /// Hands the payload to the mailbox, or drops it and gives the reason.
    fn post(
        &self,
        request: Request,
        mut payload: Payload,
    ) -> Result<(Guard<'_>, Ticket, Call), (Option<Finish>, Error)> {
        if let Err(error) = self.check(request, payload.call) {
            return Err((payload.into_owner(), error));
        }
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        payload.began = state.trace().map(|_| trace::now());
        let Some(mailbox) = &mut state.mailbox else {
            return Err((payload.into_owner(), self.health.error(None)));
        };
        payload.call = self.health.begin_message(payload.call);
        let (call, label) = (payload.call, payload.dtype.code());
        let posted = match request {
            Request::Send { to, tag } => {
                state.last_send = call;
                mailbox.send(to, tag, label, payload)
            }
            Request::Receive { from, tag } => mailbox.receive(from, tag, label, payload),
        };
        let what = "the number of sends and receives under way";
        let refuse = |payload: Payload| {
            (payload.into_owner(), ArgumentError::Limit { what, limit: MAX_PENDING }.into())
        };
        posted.map(|ticket| (guard, ticket, call)).map_err(refuse)
    }

    fn complete(self: &Arc<Self>, request: Request, payload: Payload) -> Outcome {
        let recall = AbortOnPanic(&self.health, || drop(self.shut(lock(&self.state))));
        let outcome = self.post(request, payload).map_err(|(_, error)| error).and_then(
            |(state, ticket, call)| {
                let (state, outcome) = self.drive(state, self.pace, Some(call), |state| {
                    let index =
                        state.returned.iter().position(|(returned, _)| *returned == ticket)?;
                    Some(state.returned.swap_remove(index).1)
                });
                self.delegate(state);
                outcome
            },
        );
        std::mem::forget(recall);
        outcome.inspect_err(|error| self.health.note_shown(error))
    }

    fn start(self: &Arc<Self>, request: Request, payload: Payload) {
        match self.post(request, payload) {
            Ok((mut state, ticket, call)) => {
                state.unattended.insert(ticket, call);
                self.delegate(self.advance(state));
            }
            Err((Some(finish), error)) => finish(Err(error), &self.health),
            Err((None, _)) => {}
        }
    }

    /// Leaves to the progress thread whatever nobody is waiting for.
    fn delegate(self: &Arc<Self>, state: Guard<'_>) {
        if !state.needs_thread() {
            return;
        }
        drop(state);
        let serve = || {
            let messages = self.clone();
            move || messages.serve()
        };
        match self.thread.ensure("rankwise-send", serve) {
            Ok(()) => self.thread.unpark(),
            Err(error) => {
                self.health.blame_self(Cause::Aborted, format_args!("failed: {error}"));
                drop(self.shut(lock(&self.state)));
            }
        }
    }

    fn serve(&self) {
        let idle = |state: &mut State| (!state.needs_thread() || self.is_stopping()).then_some(());
        loop {
            drop(self.drive(lock(&self.state), Pace::Background, None, idle));
            // Looked at last, since a destructor or a flush may have used up the wake-up.
            if self.is_stopping() {
                return;
            }
            std::thread::park();
        }
    }

    /// Cancels unmatched receives, and delivers what has been sent.
    pub(crate) fn deliver(&self) {
        self.relay.wait_for_sends();
        let mut state = lock(&self.state);
        state.mailbox.iter_mut().for_each(Mailbox::cancel_receives);
        let is_delivered = |state: &mut State| {
            let is_busy = |it: &Mailbox<Payload, Payload>| {
                it.needs().next().is_some() || it.in_flight().next().is_some()
            };
            (!state.mailbox.as_ref().is_some_and(is_busy)).then_some(())
        };
        state = self.advance(state);
        if is_delivered(&mut state).is_none() {
            drop(state);
            // Two ranks that close with messages for each other must not both wait.
            self.health.leave(false);
            self.stopping.store(true, Ordering::Release);
            self.waker.wake();
            drop(self.drive(lock(&self.state), Pace::Background, None, is_delivered));
        }
    }

    /// Ends whatever is still under way, and closes the links.
    pub(crate) fn close(&self) {
        self.stopping.store(true, Ordering::Release);
        let job = self.shut(lock(&self.state)).job.take();
        self.thread.join();
        self.relay.wait_for_arrivals();
        drop(job);
    }
}

impl Driver for Messages {
    fn help(&self, stage: &Stage) {
        // With nothing unattended, another thread holds the outcome and is about to hand it over.
        let is_over =
            |state: &mut State| (stage.is_done() || state.unattended.is_empty()).then_some(());
        drop(self.drive(lock(&self.state), self.pace, None, is_over));
    }

    fn hurry(&self) {}

    fn health(&self) -> &Arc<Health> {
        &self.health
    }
}
