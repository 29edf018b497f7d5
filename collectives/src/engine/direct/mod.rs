//! Collectives among the ranks of one host, through an arena and with no schedule.
//!
//! Data crosses in *pieces*, one for each meeting. Where ranks need different data, an outbox is cut
//! into a *slot* for each. Every reduction is one fold in rank order, so it rounds once.

mod movement;
mod reduction;

use std::ops::Range;
use std::sync::Weak;

use rankwise_transport::shm::{Arena, Inboxes, Window};

use super::{Context, Task};
use crate::health::{Awaited, Wait};
use crate::reduce::Pointers;
use crate::schedule::{Collective, Parts};
use crate::{Call, Error};

/// With a core each, a piece and its two outboxes should stay in the core's own cache.
const PIECE_BYTES: usize = 64 << 10;
/// When ranks share cores, a meeting costs a context switch, so there are fewer and larger ones.
const CROWDED_PIECE_BYTES: usize = 256 << 10;
const MAX_ARENA_BYTES: usize = 16 << 20;
pub(super) const LINE: usize = 64;

/// The size of an outbox, which has room for at least a cache line for each rank.
pub(super) fn outbox_bytes(ranks: usize, crowded: bool) -> usize {
    let piece = if crowded { CROWDED_PIECE_BYTES } else { PIECE_BYTES };
    (piece.min(MAX_ARENA_BYTES / 2 / ranks) / LINE).max(ranks) * LINE
}

#[derive(Debug)]
pub(super) struct Direct {
    pub(super) arena: Arena,
    /// The shared buffers that may still be alive, by serial number.
    pub(super) windows: Vec<(u64, Weak<Window>)>,
}

/// `len` bytes in pieces of `piece`. Even nothing has one, since it needs a meeting too.
#[inline]
fn pieces(len: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    let first = 0..len.min(piece);
    std::iter::successors(Some(first), move |last| {
        (last.end < len).then(|| last.end..len.min(last.end + piece))
    })
}

/// What `piece` covers of `part`, if it counts from the part's start.
#[inline]
fn within(part: Range<usize>, piece: &Range<usize>) -> Range<usize> {
    part.end.min(part.start + piece.start)..part.end.min(part.start + piece.end)
}

/// The slots of an outbox, in which its owner has none.
#[derive(Clone, Copy)]
struct Slots {
    width: usize,
    ranks: usize,
}

impl Slots {
    #[inline]
    fn len(self) -> usize {
        self.width * (self.ranks - 1)
    }

    #[inline]
    fn range(self, owner: usize, reader: usize, len: usize) -> Range<usize> {
        let start = (reader - usize::from(reader > owner)) * self.width;
        start..start + len
    }

    #[inline]
    fn read<'a>(self, inboxes: Inboxes<'a>, owner: usize, reader: usize, len: usize) -> &'a [u8] {
        &inboxes.bytes(owner, self.len())[self.range(owner, reader, len)]
    }
}

impl Context<'_> {
    #[inline]
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |&peer| peer != rank)
    }
}

impl Direct {
    #[inline]
    pub(super) fn run(
        &mut self,
        context: &Context<'_>,
        mut task: Task<'_>,
        pointers: &mut Pointers,
    ) -> Result<(), Error> {
        if !self.windows.is_empty() && self.run_in_place(context, &mut task)? {
            return Ok(());
        }
        let Task { collective, reducer, input, output } = task;
        match (collective, reducer) {
            (Collective::AllReduce { .. } | Collective::Reduce { .. }, Some(reducer)) => {
                self.reduce(context, output, collective.root(), reducer, pointers)
            }
            (Collective::ReduceScatter { parts }, Some(reducer)) => {
                self.reduce_scatter(context, input, output, parts, reducer, pointers)
            }
            (Collective::Broadcast { root, .. }, _) => self.broadcast(context, output, root),
            (Collective::AllGather { parts } | Collective::Gather { parts, .. }, _) => {
                self.gather(context, input, output, parts, collective.root())
            }
            (Collective::Scatter { parts, root }, _) => {
                self.scatter(context, input, output, parts, root)
            }
            (Collective::AllToAll { send, receive }, _) => {
                self.all_to_all(context, input, output, send, receive)
            }
            (_, None) => unreachable!("a reduction has a reducer"),
        }
    }

    /// Enters a meeting. `place` is where this rank's data lies in a shared buffer, or 0.
    #[inline]
    pub(super) fn publish(&mut self, context: &Context<'_>, place: u64) {
        let [a, b, c, d] = context.call.0;
        self.arena.publish(&[a, b, c, d, place]);
    }

    /// Waits for the meeting, checks that all made the same call, and says whether any gave a place.
    #[inline]
    pub(super) fn attend(&mut self, context: &Context<'_>) -> Result<bool, Error> {
        let mut wait = Wait::new(context.health, context.pace);
        while !self.arena.poll() {
            if !wait.linger() {
                self.sleep(context, &mut wait)?;
            }
        }
        let (inboxes, mut places) = (self.arena.boxes(0).0, 0);
        for peer in context.peers() {
            let [a, b, c, d, place] = inboxes.stamp(peer);
            if Call([a, b, c, d]) != context.call {
                return Err(context.health.disagreement(context.call, peer, Call([a, b, c, d])));
            }
            places |= place;
        }
        Ok(places != 0)
    }

    #[cold]
    fn sleep(&mut self, context: &Context<'_>, wait: &mut Wait<'_>) -> Result<(), Error> {
        let news = context.health.news();
        let absent: Vec<usize> =
            context.peers().filter(|&peer| !self.arena.has_arrived(peer)).collect();
        if absent.is_empty() {
            return Ok(());
        }
        // A rank's last act may have been to arrive, so it is looked for again once known to be gone.
        let is_lost =
            |&peer: &usize| context.health.has_lost(peer) && !self.arena.has_arrived(peer);
        if let Some(peer) = absent.iter().copied().find(is_lost) {
            return Err(context.health.blame_absence(context.health.members[peer], context.call));
        }
        let limit = wait
            .check(context.call, &absent.into_iter().map(Awaited::Message).collect::<Vec<_>>())?;
        self.arena.sleep(limit, || context.health.news() != news);
        Ok(())
    }

    /// Completes a meeting to which this rank brought `len` bytes, and returns what all brought.
    #[inline]
    fn collect(&mut self, context: &Context<'_>, len: usize) -> Result<Inboxes<'_>, Error> {
        if self.attend(context)? {
            self.repeat(context, len)?;
        }
        Ok(self.arena.boxes(0).0)
    }

    /// Some ranks brought only a place in a shared buffer. They now start over with data.
    #[cold]
    fn repeat(&mut self, context: &Context<'_>, len: usize) -> Result<(), Error> {
        let (inboxes, outbox) = self.arena.boxes(len);
        outbox.copy_from_slice(inboxes.bytes(context.rank, len));
        self.publish(context, 0);
        self.attend(context).map(drop)
    }

    /// Shows everyone the same bytes.
    #[inline]
    fn show(&mut self, context: &Context<'_>, bytes: &[u8]) {
        self.arena.boxes(bytes.len()).1.copy_from_slice(bytes);
        self.publish(context, 0);
    }

    /// Slots for parts of up to `longest` bytes, and the pieces in which those cross.
    #[inline]
    fn slots(
        &self,
        ranks: usize,
        longest: usize,
    ) -> (Slots, impl Iterator<Item = Range<usize>> + use<>) {
        let fits = longest.saturating_mul(ranks - 1) <= self.arena.capacity();
        let width = if fits { longest } else { self.arena.capacity() / (ranks - 1) / LINE * LINE };
        (Slots { width, ranks }, pieces(longest, width))
    }

    /// Shows each peer its own piece of `input`.
    #[inline]
    fn deal(
        &mut self,
        context: &Context<'_>,
        input: &[u8],
        parts: Parts<'_>,
        slots: Slots,
        piece: &Range<usize>,
    ) {
        let outbox = self.arena.boxes(slots.len()).1;
        for peer in context.peers() {
            let theirs = &input[within(parts.range(peer), piece)];
            outbox[slots.range(context.rank, peer, theirs.len())].copy_from_slice(theirs);
        }
        self.publish(context, 0);
    }
}
