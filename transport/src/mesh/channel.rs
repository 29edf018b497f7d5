//! A private set of links to the other ranks, each made when first used.
//!
//! Each group has one set for its collectives and one for its messages, so groups share no lock and
//! no queue, and a collective's data needs no tags. The price is descriptors.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use mio::{Events, Poll, Registry, Token, Waker};

use super::handshake::Purpose;
use super::inbox::{Contents, Inbox};
use super::link::{self, Link, Path, Region};
use super::shared::{Command, Shared};
use crate::lock;
use crate::shm::Segment;

const WAKER: Token = Token(usize::MAX);

#[derive(Debug)]
enum Slot {
    Unused,
    Dialling,
    Linked { link: Box<dyn Link>, is_registered: bool },
}

impl Slot {
    #[inline]
    fn link(&mut self) -> Option<&mut dyn Link> {
        if let Self::Linked { link, .. } = self { Some(&mut **link) } else { None }
    }
}

/// Ordered, non-blocking byte streams between some ranks of a job.
///
/// Peers are numbered by their place in the list that the channel was opened with. To wait, call
/// [`set_sleepy`](Self::set_sleepy), try once more, [`Sleeper::sleep`], then [`wake_up`](Self::wake_up).
#[derive(Debug)]
pub struct Channel {
    shared: Arc<Shared>,
    id: u64,
    members: Arc<[usize]>,
    slots: Vec<Slot>,
    linked: Vec<usize>,
    inbox: Arc<Inbox>,
    registry: Registry,
    sleepy: bool,
    /// The peers whose links hold back wake-ups during this sleep.
    batching: Vec<usize>,
    memory: Vec<Region>,
    /// The peers whose links know `memory`. Each learns of it at its first transfer.
    registered: Vec<usize>,
}

/// The half of a channel that sleeps, so that other threads can use the channel meanwhile.
#[derive(Debug)]
pub struct Sleeper {
    poll: Poll,
    events: Events,
}

/// Interrupts [`Sleeper::sleep`] from another thread, or else the next one.
#[derive(Clone, Debug)]
pub struct ChannelWaker(Arc<Inbox>);

impl Channel {
    pub(super) fn open(
        shared: Arc<Shared>,
        id: u64,
        members: Arc<[usize]>,
    ) -> io::Result<(Self, Sleeper)> {
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let registry = poll.registry().try_clone()?;
        let inbox = Arc::new(Inbox::new(waker));
        match lock(&shared.inboxes).entry(id) {
            std::collections::hash_map::Entry::Vacant(entry) => entry.insert(inbox.clone()),
            _ => return Err(io::Error::other(format!("channel {id} is already open"))),
        };
        let slots = members.iter().map(|_| Slot::Unused).collect();
        let (linked, batching, sleepy, memory, registered) = Default::default();
        let channel = Self {
            shared,
            id,
            members,
            slots,
            linked,
            inbox,
            registry,
            sleepy,
            batching,
            memory,
            registered,
        };
        Ok((channel, Sleeper { poll, events: Events::with_capacity(64) }))
    }

    /// The number of ranks on the channel, this one included.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Whether `peer` is this rank.
    pub fn is_self(&self, peer: usize) -> bool {
        self.members[peer] == self.shared.rank
    }

    /// Over the links that have been made so far, the longest time that an answer takes at least.
    pub fn longest_round_trip(&self) -> Duration {
        self.inbox.contents().longest_round_trip
    }

    /// A handle for interrupting the sleeper.
    pub fn waker(&self) -> ChannelWaker {
        ChannelWaker(self.inbox.clone())
    }

    /// Writes what fits of `head` followed by `body`, and returns the count, which is 0 if the link
    /// is full or still being made. They must not both be empty.
    #[inline]
    pub fn write(&mut self, peer: usize, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let sleepy = self.sleepy;
        self.link(peer)?.map_or(Ok(0), |link| link.send(head, body, sleepy))
    }

    /// Reads what has come into `head` followed by `body`, and returns the count. They must not both
    /// be empty. The end of the stream is an error.
    #[inline]
    pub fn read(&mut self, peer: usize, head: &mut [u8], body: &mut [u8]) -> io::Result<usize> {
        let sleepy = self.sleepy;
        self.link(peer)?.map_or(Ok(0), |link| link.receive(head, body, sleepy))
    }

    /// Advances what was written to `peer`, and returns how many of its last bytes are not complete.
    /// Call it until that is 0, after which they go on by themselves. Over shared memory and
    /// clear TCP it is 0 at once.
    #[inline]
    pub fn poll(&mut self, peer: usize) -> io::Result<usize> {
        let sleepy = self.sleepy;
        self.slots[peer].link().map_or(Ok(0), |link| link.poll(sleepy))
    }

    /// Lets links use a `body` that lies in `memory` in place and between calls, as RDMA does. It
    /// replaces the last registration.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until [`deregister`](Self::deregister) or the channel's drop,
    /// also in a panic. Until then, such a body
    /// - that was written must not change before [`poll`](Self::poll) shows it complete;
    /// - that a [`read`](Self::read) has left empty must not be used, but for the next read from that
    ///   peer, which must be given it again.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn register(&mut self, memory: &[Region]) {
        self.deregister();
        self.memory.extend_from_slice(memory);
    }

    /// Ends all use of the registered memory, without waiting. That may break a link which had
    /// still to complete a transfer there.
    #[inline]
    pub fn deregister(&mut self) {
        self.memory.clear();
        for peer in self.registered.drain(..) {
            if let Slot::Linked { link, is_registered } = &mut self.slots[peer] {
                link.deregister();
                *is_registered = false;
            }
        }
    }

    /// The link to `peer`, ready for a transfer, unless it is still being made.
    #[inline(always)]
    fn link(&mut self, peer: usize) -> io::Result<Option<&mut dyn Link>> {
        if !self.is_linked(peer) {
            self.connect(peer)?;
        }
        let Slot::Linked { link, is_registered } = &mut self.slots[peer] else { return Ok(None) };
        if !*is_registered && !self.memory.is_empty() {
            *is_registered = true;
            self.registered.push(peer);
            link.register(&self.memory)?;
        }
        Ok(Some(&mut **link))
    }

    #[cold]
    fn connect(&mut self, peer: usize) -> io::Result<()> {
        self.adopt_links()?;
        if matches!(self.slots[peer], Slot::Unused) {
            if self.is_self(peer) {
                self.install(peer, link::choose(Path::Itself))?;
            } else {
                self.slots[peer] = Slot::Dialling;
                self.shared.command(Command::Dial(self.members[peer], Purpose::Link(self.id)));
            }
        }
        Ok(())
    }

    fn install(&mut self, peer: usize, link: Box<dyn Link>) -> io::Result<()> {
        link.attach(&self.registry, Token(peer))?;
        self.slots[peer] = Slot::Linked { link, is_registered: false };
        self.linked.push(peer);
        Ok(())
    }

    /// Takes in the links that have been made since the last call, whoever asked for them.
    #[inline]
    pub(crate) fn adopt_links(&mut self) -> io::Result<()> {
        for (rank, link) in self.inbox.take_links() {
            if let Some(peer) = self.members.iter().position(|&member| member == rank) {
                self.install(peer, link)?;
            }
        }
        Ok(())
    }

    /// The peers that have a link, in the order they got it.
    pub(crate) fn linked(&self) -> &[usize] {
        &self.linked
    }

    #[inline]
    pub(crate) fn is_linked(&self, peer: usize) -> bool {
        matches!(self.slots[peer], Slot::Linked { .. })
    }

    /// Whether the link to `peer` has been made, and has finished connecting.
    pub(crate) fn is_open(&self, peer: usize) -> bool {
        matches!(&self.slots[peer], Slot::Linked { link, .. } if link.is_open())
    }

    /// Whether dropping the channel now could lose bytes written to `peer`.
    pub(crate) fn is_in_flight(&self, peer: usize) -> bool {
        matches!(&self.slots[peer], Slot::Linked { link, .. } if link.is_in_flight())
    }

    /// From now until [`wake_up`](Self::wake_up), whatever would block arranges to end a sleep.
    pub fn set_sleepy(&mut self) {
        self.sleepy = true;
    }

    /// Until [`wake_up`](Self::wake_up), fewer than `bytes` from `peer` need not end a sleep. The end
    /// of its stream still does.
    pub fn wake_only_for(&mut self, peer: usize, bytes: usize) {
        if let Some(link) = self.slots[peer].link() {
            link.wake_only_for(bytes);
            self.batching.push(peer);
        }
    }

    /// Undoes [`set_sleepy`](Self::set_sleepy), whether or not `sleeper` has slept.
    pub fn wake_up(&mut self, sleeper: &mut Sleeper) {
        self.sleepy = false;
        for peer in self.batching.drain(..) {
            if let Some(link) = self.slots[peer].link() {
                link.wake_only_for(1);
            }
        }
        for event in &sleeper.events {
            if let Some(link) = self.slots.get_mut(event.token().0).and_then(Slot::link) {
                link.woken();
            }
        }
        sleeper.events.clear();
    }

    /// Lets peers on this host fetch `segment` under `serial`, in place of any earlier offer.
    /// Offering `None` tells them not to wait for one.
    pub fn offer_segment(&self, serial: u64, segment: Option<Segment>) {
        self.inbox.contents().offered = Some((serial, segment));
    }

    /// Starts fetching the segment of `len` bytes that `peer` offers, now or later, under `serial`.
    pub fn request_segment(&self, peer: usize, serial: u64, len: usize) {
        let purpose = Purpose::Segment { channel: self.id, serial, len: len as u64 };
        self.shared.command(Command::Dial(self.members[peer], purpose));
    }

    /// The answer to [`request_segment`](Self::request_segment) once it has come, which is `None`
    /// if memory could not be shared. Its coming ends a sleep.
    pub fn take_segment(&self, serial: u64) -> Option<Option<Segment>> {
        let fetched = self.inbox.contents().fetched.take_if(|(found, _)| *found == serial);
        fetched.map(|(_, segment)| segment)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.shared.birth.is_inherited() {
            lock(&self.shared.inboxes).remove(&self.id);
            // Wakers keep the inbox alive, but must not keep its links open.
            *self.inbox.contents() = Contents::default();
        }
    }
}

impl Sleeper {
    /// Sleeps until a link may be ready, a waker is used, or `limit` passes.
    pub fn sleep(&mut self, limit: Duration) {
        // The only error that a valid poller gives is an interruption, which is an early return.
        let _ = self.poll.poll(&mut self.events, Some(limit));
    }
}

impl ChannelWaker {
    /// Wakes the sleeper.
    pub fn wake(&self) {
        self.0.wake();
    }
}
