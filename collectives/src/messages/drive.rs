//! The loop in which any thread advances a group's mailbox for all who use it.
//!
//! One of the waiting threads sleeps on the channel; the others sleep until that one has news.

use std::io;
use std::sync::PoisonError;
use std::time::Duration;

use rankwise_devices::DType;
use rankwise_transport::cipher;
use rankwise_transport::mailbox::{Completion, Envelope, Mailbox, Ticket};

use super::deadline::{Deadline, Mark};
use super::payload::{Finish, Payload};
use super::{Guard, Messages, Outcome, Received, State};
use crate::health::{Pace, Subject, Wait};
use crate::progress::contain;
use crate::{Call, Cause, Error, lock};

/// How soon to look again for an acknowledgement, which no event announces.
const POLL: Duration = Duration::from_millis(2);
const IDLE: Duration = Duration::from_secs(1);

impl Messages {
    /// Advances the mailbox until `done` gives a value. `call` is what the thread waits for.
    pub(super) fn drive<'a, T>(
        &'a self,
        state: Guard<'a>,
        pace: Pace,
        call: Option<Call>,
        mut done: impl FnMut(&mut State) -> Option<T>,
    ) -> (Guard<'a>, T) {
        let mut state = self.dispatch(state);
        let mut wait = Wait::on(Subject::Message, &self.health, pace);
        let mut deadline = Deadline::new(&self.health, pace);
        let (mut seen, mut value) = (moved(&state), None);
        loop {
            if let Some(value) = value.take().or_else(|| done(&mut state)) {
                return (state, value);
            }
            if seen != moved(&state) {
                seen = moved(&state);
                wait.progressed();
                if deadline.progressed() {
                    state = self.inspect(state, call, &mut deadline).0;
                }
            } else {
                drop(state);
                let backed_off = wait.back_off();
                state = lock(&self.state);
                if !backed_off {
                    let limit;
                    (state, limit) = self.inspect(state, call, &mut deadline);
                    state = self.sleep(state, pace, limit, |state| {
                        value = done(state);
                        value.is_some() || moved(state) != seen
                    });
                }
            }
            state = self.advance(state);
        }
    }

    /// Moves what can move, and hands out what has ended.
    pub(super) fn advance<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        if let Some(Err(error)) = state.mailbox.as_mut().map(Mailbox::advance) {
            drop(state);
            self.health
                .blame_self(Cause::Aborted, format_args!("could not take a connection: {error}"));
            state = lock(&self.state);
        }
        if self.health.has_failed() { self.shut(state) } else { self.dispatch(state) }
    }

    /// Judges what the mailbox waits for, and returns how long a sleep may last.
    #[cold]
    fn inspect<'a>(
        &'a self,
        state: Guard<'a>,
        call: Option<Call>,
        deadline: &mut Deadline<'_>,
    ) -> (Guard<'a>, Duration) {
        let Some(mailbox) = &state.mailbox else { return (state, POLL) };
        let call = call.or(state.unattended.values().next().copied()).unwrap_or(state.last_send);
        let mark = |peer: Option<usize>, sending| {
            let moved = peer.map_or(mailbox.moved(), |peer| mailbox.moved_with(peer));
            Mark { peer, sending, moved }
        };
        let (mut needs, mut broken, mut longest) = (Vec::new(), None, IDLE);
        for need in mailbox.needs() {
            needs.push(mark(need.peer, need.sending));
            broken = broken.or(need.peer.zip(need.broken.map(copy_of)));
        }
        if self.is_stopping() {
            needs.extend(mailbox.in_flight().map(|peer| mark(Some(peer), true)));
            longest = POLL;
        }
        drop(state);
        let checked = match broken {
            Some((peer, reason)) => Err(self.health.link_lost(peer, &reason, call)),
            None => deadline.check(call, needs),
        };
        match checked {
            Ok(limit) => (lock(&self.state), limit.min(longest)),
            Err(_) => (self.shut(lock(&self.state)), Duration::ZERO),
        }
    }

    /// Sleeps for up to `limit`, unless a last look finds a reason to stay `awake`.
    #[cold]
    fn sleep<'a>(
        &'a self,
        mut state: Guard<'a>,
        pace: Pace,
        limit: Duration,
        awake: impl FnOnce(&mut State) -> bool,
    ) -> Guard<'a> {
        if state.sleeping.is_some() {
            if !awake(&mut state) {
                state.followers += 1;
                state = self
                    .changed
                    .wait_timeout(state, limit)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
                state.followers -= 1;
            }
            return state;
        }
        state.sleeping = Some(pace);
        let mut sleeper = lock(&self.sleeper);
        state.mailbox.iter_mut().for_each(|mailbox| mailbox.channel().set_sleepy());
        state = self.advance(state);
        if !awake(&mut state) {
            drop(state);
            sleeper.sleep(limit);
            state = lock(&self.state);
        }
        state.mailbox.iter_mut().for_each(|mailbox| mailbox.channel().wake_up(&mut sleeper));
        state.sleeping = None;
        if state.followers > 0 {
            self.changed.notify_all();
        }
        state
    }

    #[inline]
    fn dispatch<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        let (mut finished, mut any) = (Vec::new(), false);
        while let Some((ticket, completion)) =
            state.mailbox.as_mut().and_then(Mailbox::next_completion)
        {
            any = true;
            finished.extend(self.settle(&mut state, ticket, completion));
        }
        if any { self.announce(state, finished) } else { state }
    }

    /// Closes the mailbox and ends everything in it, with the group's error if it has one.
    #[cold]
    pub(super) fn shut<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        let Some(mailbox) = state.mailbox.take() else { return state };
        let finished = mailbox
            .close()
            .filter_map(|(ticket, it)| self.settle(&mut state, ticket, it))
            .collect();
        self.waker.wake();
        self.announce(state, finished)
    }

    /// Lets go of a payload. A blocking caller's outcome is filed, and an asynchronous one's returned.
    fn settle(
        &self,
        state: &mut State,
        ticket: Ticket,
        completion: Completion<Payload, Payload>,
    ) -> Option<(Finish, Outcome)> {
        let (outcome, payload) = match completion {
            Completion::Sent(payload) => (Ok(Received { source: 0, len: 0 }), payload),
            Completion::Received(payload, Envelope { source, len, .. }) => (
                Ok(Received { source, len: len >> payload.dtype.size().trailing_zeros() }),
                payload,
            ),
            Completion::Unfit(payload, Envelope { source, tag, label, len, .. }) => {
                let dtype = DType::from_code(label).unwrap_or(DType::U8);
                let message = (dtype, len / dtype.size());
                let buffer = (payload.dtype, payload.as_ref().len() / payload.dtype.size());
                (Err(Error::Unfit { source_rank: source, tag, message, buffer }), payload)
            }
            Completion::SendCancelled(payload) | Completion::ReceiveCancelled(payload) => {
                (Err(self.health.error(Some(payload.call))), payload)
            }
        };
        if let (Some(began), Some(trace)) = (payload.began, state.trace()) {
            trace.add(self.health.id, payload.call, began, outcome.as_ref().err());
        }
        let Some(finish) = payload.into_owner() else {
            state.returned.push((ticket, outcome));
            return None;
        };
        state.unattended.remove(&ticket);
        Some((finish, outcome))
    }

    /// Hands over asynchronous outcomes, which runs user code, then wakes whoever may care.
    pub(super) fn announce<'a>(
        &'a self,
        mut state: Guard<'a>,
        finished: Vec<(Finish, Outcome)>,
    ) -> Guard<'a> {
        if !finished.is_empty() {
            drop(state);
            finished
                .into_iter()
                .for_each(|(finish, outcome)| contain(|| finish(outcome, &self.health)));
            state = lock(&self.state);
        }
        if state.followers > 0 {
            self.changed.notify_all();
        }
        // The progress thread waits for nothing of its own, unless the group is closing.
        if state.sleeping.is_some_and(|pace| pace != Pace::Background || self.is_stopping()) {
            self.waker.wake();
        }
        state
    }
}

fn moved(state: &State) -> u64 {
    state.mailbox.as_ref().map_or(0, Mailbox::moved)
}

/// A cipher's error keeps its type.
fn copy_of(error: &io::Error) -> io::Error {
    let plain = || io::Error::new(error.kind(), error.to_string());
    cipher::Error::of(error).map_or_else(plain, Into::into)
}
