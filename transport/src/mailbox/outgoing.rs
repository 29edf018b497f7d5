//! What a mailbox has to send to one peer.

use std::collections::{HashMap, VecDeque};
use std::io;

use super::frame::{Frame, HEADER, Kind};
use super::{Completion, Limits, Ticket};
use crate::mesh::Channel;

type Completed<S, R> = VecDeque<(Ticket, Completion<S, R>)>;

#[derive(Debug)]
enum Body<S> {
    None,
    Held(Ticket, S),
    Copied(Vec<u8>),
}

#[derive(Debug)]
struct Queued<S> {
    frame: Frame,
    body: Body<S>,
    written: usize,
}

#[derive(Debug)]
pub(super) struct Outgoing<S> {
    queue: VecDeque<Queued<S>>,
    offered: HashMap<Ticket, S>,
    /// How many eager messages in the queue still use their sender's buffer.
    held_eager: usize,
    /// How many of the last bytes written the link has yet to complete, and how many followed the
    /// last message.
    incomplete: usize,
    after_message: usize,
    /// Long messages that are written, each with the value of `flushed` at its end. A send ends
    /// only when the link has completed it, since its process may then exit.
    finishing: VecDeque<(u64, Ticket, S)>,
    flushed: u64,
    credit: usize,
    limits: Limits,
}

impl<S: AsRef<[u8]>> Outgoing<S> {
    pub(super) fn new(limits: Limits) -> Self {
        let (queue, offered, finishing) = Default::default();
        Self {
            queue,
            offered,
            held_eager: 0,
            incomplete: 0,
            after_message: 0,
            finishing,
            flushed: 0,
            credit: limits.credit,
            limits,
        }
    }

    /// Whether a message could go eagerly but for lack of credit.
    pub(super) fn lacks_credit_for(&self, len: usize) -> bool {
        len <= self.limits.eager && Limits::cost(len) > self.credit
    }

    pub(super) fn push_message(&mut self, ticket: Ticket, tag: u64, label: u8, buffer: S) {
        let len = buffer.as_ref().len();
        let frame = Frame { kind: Kind::Offer, label, tag, len: len as u64, id: ticket.0 };
        if len <= self.limits.eager && Limits::cost(len) <= self.credit {
            self.credit -= Limits::cost(len);
            self.held_eager += 1;
            self.push(Frame { kind: Kind::Eager, ..frame }, Body::Held(ticket, buffer));
        } else {
            self.offered.insert(ticket, buffer);
            self.push_frame(frame);
        }
    }

    /// Writes an eager message ahead of the queue, if that is empty and the link takes some of it.
    #[inline]
    pub(super) fn send_now(
        &mut self,
        channel: &mut Channel,
        peer: usize,
        frame: Frame,
        bytes: &[u8],
    ) -> bool {
        if self.has_frames()
            || bytes.len() > self.limits.eager
            || self.lacks_credit_for(bytes.len())
        {
            return false;
        }
        let (header, mut written) = (frame.encode(), 0);
        while written < HEADER + bytes.len() {
            // An error comes again when the queue is flushed.
            match channel.write(
                peer,
                &header[HEADER.min(written)..],
                &bytes[written.saturating_sub(HEADER)..],
            ) {
                Ok(0) | Err(_) if written == 0 => return false,
                Ok(0) | Err(_) => {
                    self.queue.push_back(Queued {
                        frame,
                        body: Body::Copied(bytes.to_vec()),
                        written,
                    });
                    break;
                }
                Ok(count) => written += count,
            }
        }
        (self.incomplete, self.after_message) = (channel.poll(peer).unwrap_or(written), 0);
        self.credit -= Limits::cost(bytes.len());
        true
    }

    pub(super) fn push_frame(&mut self, frame: Frame) {
        self.push(frame, Body::None);
    }

    fn push(&mut self, frame: Frame, body: Body<S>) {
        self.queue.push_back(Queued { frame, body, written: 0 });
    }

    /// Queues the payload of an accepted offer. False if there is no such offer.
    pub(super) fn accepted(&mut self, id: u64) -> bool {
        let Some(buffer) = self.offered.remove(&Ticket(id)) else { return false };
        self.push(Frame { id, ..Frame::of(Kind::Payload) }, Body::Held(Ticket(id), buffer));
        true
    }

    pub(super) fn add_credit(&mut self, bytes: usize) {
        self.credit = self.credit.saturating_add(bytes).min(self.limits.credit);
    }

    pub(super) fn has_frames(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        self.has_frames() || self.incomplete > 0 || !self.finishing.is_empty()
    }

    /// Whether a message has still to go. Credit and acceptances do not count.
    pub(super) fn has_messages(&self) -> bool {
        !self.offered.is_empty()
            || !self.finishing.is_empty()
            || self.incomplete > self.after_message
            || self.queue.iter().any(|queued| !matches!(queued.body, Body::None))
    }

    /// Writes what the link takes, and returns how many bytes moved.
    pub(super) fn flush<R>(
        &mut self,
        channel: &mut Channel,
        peer: usize,
        completed: &mut Completed<S, R>,
    ) -> io::Result<usize> {
        let mut total = 0;
        while let Some(Queued { frame, body, written }) = self.queue.front_mut() {
            let bytes = match body {
                Body::None => &[],
                Body::Held(_, buffer) => (*buffer).as_ref(),
                Body::Copied(bytes) => &bytes[..],
            };
            let head = &frame.encode()[HEADER.min(*written)..];
            let count = channel.write(peer, head, &bytes[written.saturating_sub(HEADER)..])?;
            if count == 0 {
                break;
            }
            total += count;
            *written += count;
            self.flushed += count as u64;
            self.after_message = if matches!(frame.kind, Kind::Eager | Kind::Payload) {
                0
            } else {
                self.after_message + count
            };
            if *written == HEADER + bytes.len()
                && let Some(Queued { frame, body: Body::Held(ticket, buffer), .. }) =
                    self.queue.pop_front()
            {
                if frame.kind == Kind::Eager {
                    self.held_eager -= 1;
                    completed.push_back((ticket, Completion::Sent(buffer)));
                } else {
                    self.finishing.push_back((self.flushed, ticket, buffer));
                }
            }
        }
        let before = std::mem::replace(&mut self.incomplete, channel.poll(peer)?);
        total += before.saturating_sub(self.incomplete);
        let complete = self.flushed.saturating_sub(self.incomplete as u64);
        let count = self.finishing.partition_point(|&(end, ..)| end <= complete);
        let sent = self.finishing.drain(..count);
        completed.extend(sent.map(|(_, ticket, buffer)| (ticket, Completion::Sent(buffer))));
        // Until there is a link the sender waits, so that a first message survives an abrupt exit.
        if self.held_eager > 0 && channel.is_open(peer) {
            self.copy_eager(completed);
        }
        Ok(total)
    }

    /// An eager message never waits for its receiver, so what does not fit the link is copied.
    #[cold]
    fn copy_eager<R>(&mut self, completed: &mut Completed<S, R>) {
        let eager = self.queue.iter_mut().rev().filter(|queued| queued.frame.kind == Kind::Eager);
        for queued in eager.take(std::mem::take(&mut self.held_eager)) {
            if let Body::Held(ticket, buffer) = std::mem::replace(&mut queued.body, Body::None) {
                queued.body = Body::Copied(buffer.as_ref().to_vec());
                completed.push_back((ticket, Completion::Sent(buffer)));
            }
        }
    }

    pub(super) fn cancel<R>(self, completed: &mut Completed<S, R>) {
        let held = self.queue.into_iter().filter_map(|queued| match queued.body {
            Body::Held(ticket, buffer) => Some((ticket, buffer)),
            _ => None,
        });
        let finishing = self.finishing.into_iter().map(|(_, ticket, buffer)| (ticket, buffer));
        let all = held.chain(self.offered).chain(finishing);
        completed.extend(all.map(|(ticket, buffer)| (ticket, Completion::SendCancelled(buffer))));
    }
}
