//! A mailbox's dealings with one peer: reading its frames and answering them.

use std::collections::HashMap;
use std::io;

use super::frame::{Frame, HEADER, Kind};
use super::matching::{Held, Matcher, Posted};
use super::outgoing::Outgoing;
use super::{Attempt, Completion, Envelope, Limits, MAX_PENDING};
use crate::mesh::Channel;

/// One read takes in a header along with a short payload.
const READ_AHEAD: usize = 2048;

#[derive(Debug)]
enum Target<R> {
    Receive(Posted<R>),
    Hold(Vec<u8>),
}

/// A payload that is being read.
#[derive(Debug)]
struct Arriving<R> {
    envelope: Envelope,
    target: Target<R>,
    filled: usize,
    is_eager: bool,
}

#[derive(Debug)]
pub(super) struct Peer<S, R> {
    rank: usize,
    pub(super) outgoing: Outgoing<S>,
    pub(super) read_error: Option<io::Error>,
    pub(super) write_error: Option<io::Error>,
    pub(super) moved: u64,
    arriving: Option<Arriving<R>>,
    accepted: HashMap<u64, (Posted<R>, Envelope)>,
    /// Credit that the peer has spent and not got back, and the part of it that is due back.
    spent: usize,
    owed: usize,
    offers_held: usize,
    limits: Limits,
    ahead: [u8; READ_AHEAD],
    unread: std::ops::Range<usize>,
}

impl<S: AsRef<[u8]>, R: AsMut<[u8]>> Peer<S, R> {
    pub(super) fn new(rank: usize, limits: Limits) -> Self {
        Self {
            rank,
            outgoing: Outgoing::new(limits),
            read_error: None,
            write_error: None,
            moved: 0,
            arriving: None,
            accepted: HashMap::new(),
            spent: 0,
            owed: 0,
            offers_held: 0,
            limits,
            ahead: [0; READ_AHEAD],
            unread: 0..0,
        }
    }

    /// Whether a receive has been matched and waits for the payload.
    pub(super) fn is_delivering(&self) -> bool {
        !self.accepted.is_empty()
            || matches!(self.arriving, Some(Arriving { target: Target::Receive(_), .. }))
    }

    fn is_needed(&self, matcher: &Matcher<S, R>) -> bool {
        // Reading while sending keeps two ranks that only send to each other from both stalling.
        matcher.names(self.rank)
            || matcher.takes_any()
            || self.is_delivering()
            || self.outgoing.has_messages()
    }

    /// Moves what can move, and returns how many bytes that was. `always_read` reads without a need.
    pub(super) fn advance(
        &mut self,
        channel: &mut Channel,
        matcher: &mut Matcher<S, R>,
        always_read: bool,
    ) -> usize {
        let mut moved = self.flush(channel, matcher);
        while self.read_error.is_none() && (always_read || self.is_needed(matcher)) {
            match self.read(channel, matcher) {
                Ok(0) => break,
                Ok(count) => moved += count + self.flush(channel, matcher),
                Err(error) => self.read_error = Some(error),
            }
        }
        moved
    }

    #[inline]
    pub(super) fn flush(&mut self, channel: &mut Channel, matcher: &mut Matcher<S, R>) -> usize {
        if !self.outgoing.has_output() || self.write_error.is_some() {
            return 0;
        }
        self.outgoing.flush(channel, self.rank, &mut matcher.completed).unwrap_or_else(|error| {
            self.write_error = Some(error);
            0
        })
    }

    /// Takes one step through the incoming stream, and returns 0 only if that has to wait.
    fn read(&mut self, channel: &mut Channel, matcher: &mut Matcher<S, R>) -> io::Result<usize> {
        let ahead = &self.ahead[self.unread.clone()];
        let count = if let Some(Arriving { envelope, target, filled, .. }) = &mut self.arriving {
            let rest = match target {
                Target::Receive(receive) => &mut receive.buffer.as_mut()[*filled..envelope.len],
                Target::Hold(bytes) => &mut bytes[*filled..],
            };
            let mut count = ahead.len().min(rest.len());
            rest[..count].copy_from_slice(&ahead[..count]);
            self.unread.start += count;
            if count == 0 {
                count = channel.read(self.rank, &mut [], rest)?;
            }
            *filled += count;
            count
        } else if let Some(header) = ahead.first_chunk() {
            let frame = Frame::decode(header).ok_or_else(|| violation("an unknown frame"))?;
            self.unread.start += HEADER;
            self.handle(frame, matcher)?;
            HEADER
        } else {
            self.read_ahead(channel)?
        };
        if let Some(arrived) = self.arriving.take_if(|it| it.filled == it.envelope.len) {
            self.finish(arrived, matcher);
        }
        Ok(count)
    }

    #[inline]
    fn read_ahead(&mut self, channel: &mut Channel) -> io::Result<usize> {
        let kept = self.unread.len();
        if kept > 0 {
            self.ahead.copy_within(self.unread.clone(), 0);
        }
        self.unread = 0..kept;
        let count = channel.read(self.rank, &mut [], &mut self.ahead[kept..])?;
        self.unread.end += count;
        Ok(count)
    }

    /// Takes the next thing in the stream, if that is a whole short message that fits.
    #[inline]
    pub(super) fn receive_now(
        &mut self,
        channel: &mut Channel,
        tag: u64,
        label: u8,
        into: &mut [u8],
    ) -> Attempt {
        if self.arriving.is_some() || self.read_error.is_some() || self.outgoing.has_output() {
            return Attempt::Post;
        }
        if self.unread.is_empty() {
            match self.read_ahead(channel) {
                Ok(0) => return Attempt::Nothing,
                Ok(_) => {}
                Err(error) => self.read_error = Some(error),
            }
        }
        let message =
            self.ahead[self.unread.clone()].split_first_chunk().and_then(|(header, rest)| {
                let frame = Frame::decode(header)
                    .filter(|it| (it.kind, it.tag, it.label) == (Kind::Eager, tag, label))?;
                rest.get(..usize::try_from(frame.len).ok()?)
            });
        let is_due = |bytes: &&[u8]| {
            bytes.len() <= into.len()
                && self.spent + Limits::cost(bytes.len()) <= self.limits.credit
        };
        let Some(bytes) = message.filter(is_due) else { return Attempt::Post };
        let len = bytes.len();
        into[..len].copy_from_slice(bytes);
        self.unread.start += HEADER + len;
        self.spent += Limits::cost(len);
        self.refund(len);
        Attempt::Received(len)
    }

    fn handle(&mut self, frame: Frame, matcher: &mut Matcher<S, R>) -> io::Result<()> {
        let len = usize::try_from(frame.len).unwrap_or(usize::MAX);
        let envelope = Envelope { source: self.rank, tag: frame.tag, label: frame.label, len };
        match frame.kind {
            Kind::Eager => {
                if len > self.limits.eager || self.spent + Limits::cost(len) > self.limits.credit {
                    return Err(violation(&format!("{len} bytes that it had no credit for")));
                }
                self.spent += Limits::cost(len);
                let target = matcher
                    .claim(&envelope)
                    .map_or_else(|| Target::Hold(vec![0; len]), Target::Receive);
                self.arriving = Some(Arriving { envelope, target, filled: 0, is_eager: true });
            }
            Kind::Offer
                if self.offers_held >= MAX_PENDING || self.accepted.contains_key(&frame.id) =>
            {
                return Err(violation("more offers than it may"));
            }
            Kind::Offer => {
                self.offers_held += 1;
                self.hold_or_deliver(envelope, Held::Offer(frame.id), matcher);
            }
            Kind::Accept if self.outgoing.accepted(frame.id) => {}
            Kind::Accept => return Err(violation("an acceptance of nothing")),
            Kind::Payload => {
                let accepted = self.accepted.remove(&frame.id);
                let (receive, envelope) =
                    accepted.ok_or_else(|| violation("an unasked payload"))?;
                let target = Target::Receive(receive);
                self.arriving = Some(Arriving { envelope, target, filled: 0, is_eager: false });
            }
            Kind::Credit => self.outgoing.add_credit(len),
        }
        Ok(())
    }

    fn finish(
        &mut self,
        Arriving { envelope, target, is_eager, .. }: Arriving<R>,
        matcher: &mut Matcher<S, R>,
    ) {
        match target {
            // A receive may have been posted while the payload was coming in.
            Target::Hold(bytes) => self.hold_or_deliver(envelope, Held::Payload(bytes), matcher),
            Target::Receive(receive) => {
                if is_eager {
                    self.refund(envelope.len);
                }
                matcher
                    .completed
                    .push_back((receive.ticket, Completion::Received(receive.buffer, envelope)));
            }
        }
    }

    fn hold_or_deliver(&mut self, envelope: Envelope, held: Held, matcher: &mut Matcher<S, R>) {
        match matcher.claim(&envelope) {
            Some(receive) => self.deliver(receive, envelope, held, matcher),
            None => matcher.held.push_back((envelope, held)),
        }
    }

    pub(super) fn deliver(
        &mut self,
        mut receive: Posted<R>,
        envelope: Envelope,
        held: Held,
        matcher: &mut Matcher<S, R>,
    ) {
        match held {
            Held::Payload(bytes) => {
                receive.buffer.as_mut()[..bytes.len()].copy_from_slice(&bytes);
                let target = Target::Receive(receive);
                self.finish(
                    Arriving { envelope, target, filled: bytes.len(), is_eager: true },
                    matcher,
                );
            }
            Held::Offer(id) => {
                self.offers_held -= 1;
                if let Some((earlier, _)) = self.accepted.insert(id, (receive, envelope)) {
                    self.read_error = Some(violation("one offer twice"));
                    matcher
                        .completed
                        .push_back((earlier.ticket, Completion::ReceiveCancelled(earlier.buffer)));
                }
                self.outgoing.push_frame(Frame { id, ..Frame::of(Kind::Accept) });
            }
        }
    }

    fn refund(&mut self, len: usize) {
        self.owed += Limits::cost(len);
        if self.owed >= self.limits.credit / 4 {
            self.spent -= self.owed;
            let len = std::mem::take(&mut self.owed) as u64;
            self.outgoing.push_frame(Frame { len, ..Frame::of(Kind::Credit) });
        }
    }

    pub(super) fn cancel(self, matcher: &mut Matcher<S, R>) {
        let arriving = self.arriving.and_then(|arriving| match arriving.target {
            Target::Receive(receive) => Some(receive),
            Target::Hold(_) => None,
        });
        for receive in self.accepted.into_values().map(|(receive, _)| receive).chain(arriving) {
            matcher
                .completed
                .push_back((receive.ticket, Completion::ReceiveCancelled(receive.buffer)));
        }
        self.outgoing.cancel(&mut matcher.completed);
    }
}

fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer sent {what}"))
}
