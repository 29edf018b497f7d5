//! Carries collectives among the ranks of one host, through an arena and with no schedule.
//!
//! The ranks go in *rounds*: each writes its outbox, publishes its call, waits for all, and reads.
//! Data crosses in *pieces* that fit an outbox. Every reduction is one fold in rank order, so it
//! rounds once.

mod exposure;
mod movement;
mod reduction;
mod update;
mod zero_copy;

use std::ops::Range;

use exposure::Windows;
pub(super) use exposure::has_places;
use rankwise_transport::shm::{Arena, copy};

use super::interface::{Carrier, Context, Pass};
use super::small::longest_part;
use crate::collective::Parts;
use crate::cut::{LINE, within};
use crate::health::{Awaited, Wait};
use crate::reduce::Pointers;
use crate::{Call, Error};

/// With a core each, a piece and its copies should stay in the core's own cache.
const PIECE_BYTES: usize = 64 << 10;
/// When ranks share cores, a round costs a context switch, so there are fewer and larger ones.
const CROWDED_PIECE_BYTES: usize = 256 << 10;
const MAX_ARENA_BYTES: usize = 32 << 20;

/// Two pieces, each with room for at least a cache line for each peer. Only an update, which sends
/// gradients and weights at once, uses the second.
pub(super) fn outbox_bytes(ranks: usize, crowded: bool) -> usize {
    let piece = if crowded { CROWDED_PIECE_BYTES } else { PIECE_BYTES };
    2 * (piece.min(MAX_ARENA_BYTES / 6 / ranks) / LINE).max(ranks) * LINE
}

#[derive(Debug)]
pub(super) struct SharedMemory {
    arena: Arena,
    pub(super) windows: Windows,
    pointers: Pointers,
}

/// Why a collective did not run to its end.
enum Stop {
    Failed(Error),
    /// Some ranks brought only a place in a shared buffer to the first round. All start over.
    Mixed,
}

impl Carrier<Pass<'_>> for SharedMemory {
    #[inline]
    fn run(&mut self, context: &Context<'_>, mut pass: Pass<'_>) -> Result<(), Error> {
        if !self.windows.is_empty() && self.run_without_copies(context, &mut pass)? {
            return Ok(());
        }
        let Pass { ref collective, reducer, input, output } = pass;
        let longest = longest_part(self, context, collective)?;
        loop {
            let result = match reducer {
                None => self.exchange(context, collective, longest, input, output),
                Some(reducer) if collective.kind.shape().scatters => {
                    self.reduce_scatter(context, collective.parts, reducer, input, output)
                }
                Some(reducer) => self.reduce(context, collective.root(), reducer, output),
            };
            match result {
                Ok(()) => return Ok(()),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Mixed) => {}
            }
        }
    }
}

impl SharedMemory {
    pub(super) fn new(arena: Arena, ranks: usize) -> Self {
        Self { arena, windows: Windows::default(), pointers: Pointers::with_capacity(ranks) }
    }

    /// What a rank shows to all in one round.
    #[inline]
    fn piece(&self) -> usize {
        self.arena.capacity() / 2
    }

    /// What it shows to each peer.
    #[inline]
    fn slot_piece(&self) -> usize {
        self.arena.slot_capacity() / 2 / LINE * LINE
    }

    /// A round of whatever the outbox holds.
    #[inline]
    pub(super) fn barrier(&mut self, context: &Context<'_>) -> Result<(), Error> {
        self.publish(context, 0);
        self.wait_for_all(context).map(drop)
    }

    /// Enters a round. `place` is where this rank's data lies in a shared buffer, or 0.
    #[inline]
    fn publish(&mut self, context: &Context<'_>, place: u64) {
        let [a, b, c, d] = context.call.0;
        self.arena.publish(&[a, b, c, d, place]);
    }

    /// Ends a round, checks that all made the same call, and says whether any gave a place.
    #[inline(always)]
    fn wait_for_all(&mut self, context: &Context<'_>) -> Result<bool, Error> {
        if !self.arena.poll() {
            self.wait(context)?;
        }
        let mut places = 0;
        for peer in context.peers() {
            let [a, b, c, d, place] = self.arena.stamp(peer);
            if Call([a, b, c, d]) != context.call {
                return Err(context.health.disagreement(context.call, peer, Call([a, b, c, d])));
            }
            places |= place;
        }
        Ok(places != 0)
    }

    fn wait(&mut self, context: &Context<'_>) -> Result<(), Error> {
        let mut wait = Wait::new(context.health, context.pace);
        while !self.arena.poll() {
            if !wait.back_off() {
                self.sleep(context, &mut wait)?;
            }
        }
        Ok(())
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

    /// Ends a round to which all should have brought data.
    #[inline(always)]
    fn wait_for_data(&mut self, context: &Context<'_>) -> Result<(), Stop> {
        match self.wait_for_all(context) {
            Ok(false) => Ok(()),
            Ok(true) => Err(Stop::Mixed),
            Err(error) => Err(Stop::Failed(error)),
        }
    }

    /// Enters a round with the same bytes for everyone.
    #[inline(always)]
    fn show_all(&mut self, context: &Context<'_>, bytes: &[u8]) {
        if !bytes.is_empty() {
            copy(bytes, self.arena.outgoing(None, bytes.len()));
        }
        self.publish(context, 0);
    }

    /// Enters a round with a piece of each peer's own part of `input`.
    #[inline]
    fn show_each(
        &mut self,
        context: &Context<'_>,
        input: &[u8],
        parts: Parts<'_>,
        piece: &Range<usize>,
    ) {
        for peer in context.peers() {
            let theirs = &input[within(parts.range(peer), piece)];
            copy(theirs, self.arena.outgoing(Some(peer), theirs.len()));
        }
        self.publish(context, 0);
    }
}
