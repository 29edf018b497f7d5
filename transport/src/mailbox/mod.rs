//! Tagged messages over a [`Channel`].
//!
//! A short message goes at once, against credit that the receiver returns as it takes messages. A
//! long one, or any once credit is out, is only *offered* and stays with its sender until a receive
//! matches it. So unasked messages take bounded memory, yet never stand in another's way.

mod frame;
mod limits;
mod matching;
mod outgoing;
mod peer;
mod status;

use std::io;

use frame::{Frame, Kind};
use limits::Limits;
pub use limits::MAX_PENDING;
use matching::{Matcher, Posted};
use peer::Peer;
pub use status::{Attempt, Completion, Envelope, Need, Ticket};

use crate::mesh::Channel;

/// Sends from buffers `S` and receives into buffers `R`, which it holds meanwhile.
///
/// It has no thread and never blocks: it moves only in calls to it. Messages between two ranks
/// with one tag arrive in order. Peers out of range cause a panic, as indices do.
#[derive(Debug)]
pub struct Mailbox<S, R> {
    channel: Channel,
    peers: Vec<Option<Box<Peer<S, R>>>>,
    /// The peers that have been dealt with.
    known: Vec<usize>,
    matcher: Matcher<S, R>,
    issued: u64,
    returned: u64,
    moved: u64,
}

impl<S: AsRef<[u8]>, R: AsMut<[u8]>> Mailbox<S, R> {
    /// Takes over a channel, whose other ends must be mailboxes too.
    pub fn new(channel: Channel) -> Self {
        let peers = (0..channel.size()).map(|_| None).collect();
        let matcher = Matcher::new(channel.size());
        Self { channel, peers, known: Vec::new(), matcher, issued: 0, returned: 0, moved: 0 }
    }

    /// The channel, for sleeping on it.
    pub fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    fn ticket(&mut self) -> Option<Ticket> {
        (self.issued - self.returned < MAX_PENDING as u64).then(|| {
            self.issued += 1;
            Ticket(self.issued)
        })
    }

    #[inline]
    fn parts(&mut self, rank: usize) -> (&mut Peer<S, R>, &mut Channel, &mut Matcher<S, R>) {
        let peer = self.peers[rank].get_or_insert_with(|| {
            self.known.push(rank);
            let limits = if self.channel.is_self(rank) { Limits::SELF } else { Limits::PEER };
            Box::new(Peer::new(rank, limits))
        });
        (peer, &mut self.channel, &mut self.matcher)
    }

    fn advance_peer(&mut self, rank: usize, always_read: bool) {
        let (peer, channel, matcher) = self.parts(rank);
        let moved = peer.advance(channel, matcher, always_read) as u64;
        peer.moved += moved;
        self.moved += moved;
    }

    /// Starts a send, or gives the buffer back if [`MAX_PENDING`] are held.
    pub fn send(&mut self, to: usize, tag: u64, label: u8, buffer: S) -> Result<Ticket, S> {
        let Some(ticket) = self.ticket() else { return Err(buffer) };
        if self.parts(to).0.outgoing.lacks_credit_for(buffer.as_ref().len()) {
            self.advance_peer(to, true);
        }
        self.parts(to).0.outgoing.push_message(ticket, tag, label, buffer);
        self.advance_peer(to, false);
        Ok(ticket)
    }

    /// Starts a receive from one peer or any, or gives the buffer back if [`MAX_PENDING`] are held.
    pub fn receive(
        &mut self,
        from: Option<usize>,
        tag: u64,
        label: u8,
        buffer: R,
    ) -> Result<Ticket, R> {
        let Some(ticket) = self.ticket() else { return Err(buffer) };
        let mut source = from;
        if let Some((receive, envelope, held)) =
            self.matcher.post(Posted { ticket, source, tag, label, buffer })
        {
            let (peer, _, matcher) = self.parts(envelope.source);
            peer.deliver(receive, envelope, held, matcher);
            source = Some(envelope.source);
        }
        if let Some(source) = source {
            self.advance_peer(source, false);
        }
        Ok(ticket)
    }

    /// A short cut for [`send`](Self::send) that needs no hold on the buffer, and says if it worked.
    #[inline]
    pub fn try_send(&mut self, to: usize, tag: u64, label: u8, bytes: &[u8]) -> bool {
        let (peer, channel, _) = self.parts(to);
        let frame = Frame { kind: Kind::Eager, label, tag, len: bytes.len() as u64, id: 0 };
        let sent = peer.write_error.is_none() && peer.outgoing.send_now(channel, to, frame, bytes);
        peer.moved += u64::from(sent);
        self.moved += u64::from(sent);
        sent
    }

    /// A short cut for [`receive`](Self::receive), while no other message or receive is waiting.
    #[inline]
    pub fn try_receive(&mut self, from: usize, tag: u64, label: u8, into: &mut [u8]) -> Attempt {
        if self.issued != self.returned || !self.matcher.held.is_empty() {
            return Attempt::Post;
        }
        let (peer, channel, matcher) = self.parts(from);
        let attempt = peer.receive_now(channel, tag, label, into);
        if matches!(attempt, Attempt::Received(_)) {
            let moved = 1 + peer.flush(channel, matcher) as u64;
            peer.moved += moved;
            self.moved += moved;
        }
        attempt
    }

    /// Moves everything that can move without waiting.
    pub fn advance(&mut self) -> io::Result<()> {
        if self.matcher.takes_any() {
            self.channel.adopt_links()?;
            for index in 0..self.channel.linked().len() {
                self.parts(self.channel.linked()[index]);
            }
        }
        // Starting with another peer each time keeps a busy one from starving the rest.
        let first = self.issued as usize;
        for index in 0..self.known.len() {
            self.advance_peer(self.known[(first + index) % self.known.len()], false);
        }
        Ok(())
    }

    /// A count that grows whenever bytes move.
    pub fn moved(&self) -> u64 {
        self.moved
    }

    /// A count that grows whenever bytes move to or from `peer`.
    pub fn moved_with(&self, peer: usize) -> u64 {
        self.peers[peer].as_ref().map_or(0, |peer| peer.moved)
    }

    /// Takes the next send or receive that has ended.
    pub fn next_completion(&mut self) -> Option<(Ticket, Completion<S, R>)> {
        self.matcher.completed.pop_front().inspect(|_| self.returned += 1)
    }

    fn known(&self) -> impl Iterator<Item = (usize, &Peer<S, R>)> {
        self.known.iter().filter_map(|&rank| Some((rank, self.peers[rank].as_deref()?)))
    }

    /// Everything that the mailbox is waiting for.
    pub fn needs(&self) -> impl Iterator<Item = Need<'_>> {
        let named = self.known().flat_map(|(rank, peer)| {
            let need = |sending, broken| Need { peer: Some(rank), sending, broken };
            let (read_error, write_error) = (peer.read_error.as_ref(), peer.write_error.as_ref());
            // A receive from anyone outlasts a peer that has gone, but not one that talks nonsense.
            let is_garbled = read_error.is_some_and(|it| it.kind() == io::ErrorKind::InvalidData);
            let receiving = self.matcher.names(rank)
                || peer.is_delivering()
                || is_garbled && self.matcher.takes_any();
            let sending =
                peer.outgoing.has_messages().then(|| need(true, write_error.or(read_error)));
            receiving.then(|| need(false, read_error)).into_iter().chain(sending)
        });
        named.chain(self.matcher.takes_any().then_some(Need {
            peer: None,
            sending: false,
            broken: None,
        }))
    }

    /// Whether there are bytes to write that only [`advance`](Self::advance) will send.
    pub fn has_output(&self) -> bool {
        self.known().any(|(_, peer)| peer.outgoing.has_output() && peer.write_error.is_none())
    }

    /// The peers whose hosts have not acknowledged all that was written to them.
    pub fn in_flight(&self) -> impl Iterator<Item = usize> {
        self.known.iter().copied().filter(|&rank| self.channel.is_in_flight(rank))
    }

    /// Cancels the receives that no message has matched.
    pub fn cancel_receives(&mut self) {
        self.matcher.cancel_posted();
    }

    /// Closes the channel, and returns every buffer that was still held.
    pub fn close(mut self) -> impl Iterator<Item = (Ticket, Completion<S, R>)> {
        self.matcher.cancel_posted();
        self.peers.drain(..).flatten().for_each(|peer| peer.cancel(&mut self.matcher));
        self.matcher.completed.into_iter()
    }
}
