//! Carries collectives among the ranks of one host, through an arena and with no schedule.
//!
//! The ranks go in *rounds*: each writes its outbox, publishes its call, waits for all, and reads.
//! Data crosses in *pieces* that fit an outbox. Every reduction is one fold in rank order, so it
//! rounds once.
//!
//! Every operation is a full barrier, in which all ranks' calls are compared. So even a broadcast's
//! root learns of a disagreement in the same call.

mod exposure;
mod lanes;
mod movement;
mod reduction;
mod set_up;
mod single_copy;
#[cfg(test)]
mod tests;
mod update;
mod zero_copy;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use exposure::Windows;
pub(super) use exposure::has_places;
pub(super) use lanes::MAX_LANES;
use rankwise_transport::shm::{Arena, Stamp, copy};
pub(crate) use set_up::Resources;
use single_copy::{MIN_PART_BYTES, Trials};

use super::interface::{Carrier, Context, Pass};
use super::small::longest_part;
use crate::collective::Parts;
use crate::cut::within;
use crate::health::{Awaited, Wait};
use crate::kind::Flow;
use crate::options::ThreadPool;
use crate::reduce::Pointers;
use crate::{Call, Error};

#[derive(Debug)]
pub(super) struct SharedMemory {
    arena: Arena,
    is_crowded: bool,
    pointers: Pointers,
    pub(super) windows: Windows,
    /// The lanes beyond this first one.
    lanes: Vec<Self>,
    pool: ThreadPool,
    /// The last round that any lane has waited for.
    last_round: Arc<AtomicU64>,
    trials: Trials,
}

/// Why a collective did not run to its end.
enum Stop {
    Failed(Error),
    /// Some ranks brought only a place in a shared buffer to the first round. All start over.
    Mixed,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Carrier<Pass<'_>> for SharedMemory {
    #[inline]
    fn run(&mut self, context: &Context<'_>, mut pass: Pass<'_>) -> Result<(), Error> {
        if !self.windows.is_empty() && self.run_without_copies(context, &mut pass)? {
            return Ok(());
        }
        let longest = longest_part(self, context, &pass.collective)?;
        loop {
            let Pass { ref collective, reducer, input, ref mut output } = pass;
            let shape = collective.kind.shape();
            let result = match reducer {
                None if longest >= MIN_PART_BYTES
                    && shape.flow == Flow::All
                    && !self.trials.is_denied =>
                {
                    self.exchange_long(context, &mut pass, longest)
                }
                None => self.exchange(context, collective, longest, input, output),
                Some(reducer) if shape.scatters => {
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
    /// What a rank shows to all in one round. Where ranks have a core each, half a piece gets its
    /// readers started sooner.
    #[inline]
    fn piece(&self) -> usize {
        self.arena.layout().outbox_capacity() >> u32::from(!self.is_crowded)
    }

    /// What it shows to each peer.
    #[inline]
    fn slot_piece(&self) -> usize {
        self.arena.layout().slot_capacity() / 2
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
        self.arena.publish(&stamp(context, place));
    }

    /// Ends a round, checks that all made the same call, and says whether any gave a place.
    #[inline(always)]
    fn wait_for_all(&mut self, context: &Context<'_>) -> Result<bool, Error> {
        if !self.arena.poll() {
            self.wait(context)?;
        }
        if self.arena.is_unanimous() {
            return Ok(self.arena.stamp(context.rank)[4] != 0);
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
        let (mut wait, mut seen) = (Wait::new(context.health, context.pace), None);
        while !self.arena.poll() {
            if !wait.back_off() {
                // A peer with fewer threads comes to this lane only after the others.
                let last_round = self.last_round.load(Ordering::Relaxed);
                if seen.replace(last_round).is_some_and(|seen| seen != last_round) {
                    wait.progressed();
                }
                self.sleep(context, &mut wait)?;
            }
        }
        self.last_round.store(self.arena.rounds_and_reads()[0], Ordering::Relaxed);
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

#[inline]
fn stamp(context: &Context<'_>, place: u64) -> Stamp {
    let [a, b, c, d] = context.call.0;
    [a, b, c, d, place]
}
