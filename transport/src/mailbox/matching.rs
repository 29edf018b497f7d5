//! Pairs messages with receives, each in the order that they came.

use std::collections::VecDeque;

use super::{Completion, Envelope, Ticket};

/// A receive.
#[derive(Debug)]
pub(super) struct Posted<R> {
    pub(super) ticket: Ticket,
    pub(super) source: Option<usize>,
    pub(super) tag: u64,
    pub(super) label: u8,
    pub(super) buffer: R,
}

impl<R: AsMut<[u8]>> Posted<R> {
    fn asks_for(&self, envelope: &Envelope) -> bool {
        self.tag == envelope.tag && self.source.is_none_or(|source| source == envelope.source)
    }

    fn fits(&mut self, envelope: &Envelope) -> bool {
        self.label == envelope.label && envelope.len <= self.buffer.as_mut().len()
    }
}

/// What there is of a message that nobody has asked for yet.
#[derive(Debug)]
pub(super) enum Held {
    Payload(Vec<u8>),
    Offer(u64),
}

#[derive(Debug)]
pub(super) struct Matcher<S, R> {
    pub(super) posted: VecDeque<Posted<R>>,
    pub(super) held: VecDeque<(Envelope, Held)>,
    pub(super) completed: VecDeque<(Ticket, Completion<S, R>)>,
    /// How many posted receives name each peer. The last counts those that take any.
    demand: Vec<u32>,
}

impl<S, R: AsMut<[u8]>> Matcher<S, R> {
    pub(super) fn new(peers: usize) -> Self {
        let (posted, held, completed) = Default::default();
        Self { posted, held, completed, demand: vec![0; peers + 1] }
    }

    fn demand(&mut self, source: Option<usize>) -> &mut u32 {
        let index = source.unwrap_or(self.demand.len() - 1);
        &mut self.demand[index]
    }

    pub(super) fn names(&self, peer: usize) -> bool {
        self.demand[peer] > 0
    }

    pub(super) fn takes_any(&self) -> bool {
        self.names(self.demand.len() - 1)
    }

    /// Gives a new receive the message that waits for it, or else keeps the receive.
    pub(super) fn post(&mut self, mut receive: Posted<R>) -> Option<(Posted<R>, Envelope, Held)> {
        let Some(index) = self.held.iter().position(|(envelope, _)| receive.asks_for(envelope))
        else {
            *self.demand(receive.source) += 1;
            self.posted.push_back(receive);
            return None;
        };
        let envelope = self.held[index].0;
        if !receive.fits(&envelope) {
            self.completed.push_back((receive.ticket, Completion::Unfit(receive.buffer, envelope)));
            return None;
        }
        self.held.remove(index).map(|(_, held)| (receive, envelope, held))
    }

    /// Takes the receive that waits for a new message.
    pub(super) fn claim(&mut self, envelope: &Envelope) -> Option<Posted<R>> {
        loop {
            let index = self.posted.iter().position(|receive| receive.asks_for(envelope))?;
            let mut receive = self.posted.remove(index)?;
            *self.demand(receive.source) -= 1;
            if receive.fits(envelope) {
                return Some(receive);
            }
            self.completed
                .push_back((receive.ticket, Completion::Unfit(receive.buffer, *envelope)));
        }
    }

    pub(super) fn cancel_posted(&mut self) {
        self.demand.fill(0);
        let cancelled = self.posted.drain(..);
        self.completed
            .extend(cancelled.map(|it| (it.ticket, Completion::ReceiveCancelled(it.buffer))));
    }
}
