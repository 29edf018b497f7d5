//! The update among the ranks of one host.
//!
//! Gradients and weights each cross the arena, unless they lie in a shared buffer on every rank. Then
//! an owner reads its peers' gradients, or writes their weights, where they lie.
//!
//! In a round, a slot brings a window of gradients and the weights of an earlier one, and goes back
//! with the next of each. A core gets more from memory on several streams than on one, so a round's
//! fold and copies go by turns, a *stripe* at a time.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;

use rankwise_transport::shm::Destination;

use super::SharedMemory;
use super::exposure::{Exposure, MIN_BYTES};
use crate::Error;
use crate::carrier::update::FREE_WINDOW_BYTES;
use crate::carrier::{Context, Update};
use crate::cut::LINE;

/// The address of every rank's bytes, if all have exposed theirs.
type Addresses = Option<Vec<*mut u8>>;

/// Of the wider dtype, unless that would leave the weights less than a cache line.
const STRIPE_BYTES: usize = 8 * LINE;

/// The window that is at each stage in a round.
#[derive(Default)]
struct Stages {
    /// Its gradients go to their owners.
    scatter: Option<Range<usize>>,
    /// Its gradients are reduced, and after the stripes its weights are updated.
    fold: Option<Range<usize>>,
    /// Its new weights go into the slots.
    show: Option<Range<usize>>,
    /// They go into the other ranks' weights.
    gather: Option<Range<usize>>,
}

/// A copy that is made in stripes.
struct Striped {
    from: *const u8,
    into: *mut u8,
    len: usize,
    stripe_bytes: usize,
    /// How far its stripes lie behind their places: at most a line, and so at most a stripe.
    lag: usize,
    destination: Destination,
}

impl Striped {
    /// # Safety
    /// Both addresses are of `len` bytes that nothing else is using. A fence must follow.
    #[inline(always)]
    unsafe fn copy(&self, stripe: usize) {
        let edge = |at: usize| (at * self.stripe_bytes).saturating_sub(self.lag).min(self.len);
        let (start, end) = (edge(stripe), edge(stripe + 1));
        // SAFETY: the caller's promise.
        unsafe {
            let from = slice::from_raw_parts(self.from.add(start), end - start);
            let into = slice::from_raw_parts_mut(self.into.add(start), end - start);
            self.destination.copy_unfenced(from, into);
        }
    }
}

struct Rounds<'a, 'b> {
    context: &'a Context<'a>,
    update: Update<'b>,
    shared_gradients: Addresses,
    shared_weights: Addresses,
    /// The bytes of a slot for gradients, and again for weights.
    half: usize,
    /// The elements of a stripe.
    step: usize,
    destination: Destination,
    /// Where each rank's gradients lie for this round's fold, if it has one.
    sources: Vec<*const u8>,
    /// In an order in which each stripe of a slot is read before it is overwritten.
    copies: Vec<Striped>,
}

impl SharedMemory {
    pub(crate) fn update(
        &mut self,
        context: &Context<'_>,
        update: Update<'_>,
    ) -> Result<(), Error> {
        // Both are the same on all ranks that make this call.
        if self.windows.is_empty() || update.gradients.len() < MIN_BYTES {
            // SAFETY: nothing is exposed.
            return unsafe { self.update_in_rounds(context, update, [None, None]) };
        }
        // SAFETY: peers write only the weights, which are borrowed exclusively.
        let exposures = unsafe {
            [
                self.windows.expose(update.gradients, false),
                self.windows.expose(update.weights, true),
            ]
        };
        let places = exposures.each_ref().map(|it| it.as_ref().map_or(0, |it| it.place));
        let places = bytemuck::bytes_of(&places);
        self.arena.outgoing(None, places.len()).copy_from_slice(places);
        self.barrier(context)?;
        let gradients = self.addresses(context, &exposures, 0, update.gradients.len())?;
        let weights = self.addresses(context, &exposures, 1, update.weights.len())?;
        let is_exposed = gradients.is_some() || weights.is_some();
        // SAFETY: all ranks' bytes stay exposed until the round below, or else they are detached.
        unsafe { self.update_in_rounds(context, update, [gradients, weights])? };
        if is_exposed {
            self.barrier(context)?;
        }
        exposures.into_iter().flatten().for_each(Exposure::end);
        Ok(())
    }

    /// Where the `len` bytes of each rank's gradients or weights lie, by the places that it showed.
    fn addresses(
        &self,
        context: &Context<'_>,
        exposures: &[Option<Exposure>; 2],
        index: usize,
        len: usize,
    ) -> Result<Addresses, Error> {
        let Some(ours) = &exposures[index] else { return Ok(None) };
        let place = |rank: usize| match rank == context.rank {
            true => ours.place,
            false => u64::from_ne_bytes(self.arena.incoming(rank, true, 16).as_chunks().0[index]),
        };
        let locate = |rank| ours.locate(context, (rank, place(rank)), 0..len);
        let all_share = context.peers().all(|peer| ours.is_beside(place(peer)));
        all_share.then(|| (0..context.size).map(locate).collect()).transpose()
    }

    /// # Safety
    /// Each address is of as many bytes as this rank's own buffer. Until all ranks have returned,
    /// nobody writes the gradients, and only an element's owner touches its weights.
    unsafe fn update_in_rounds(
        &mut self,
        context: &Context<'_>,
        update: Update<'_>,
        [shared_gradients, shared_weights]: [Addresses; 2],
    ) -> Result<(), Error> {
        let (shards, destination) = (update.shards, Destination::of_output(update.weights.len()));
        let uses_slots = shared_gradients.is_none() || shared_weights.is_none();
        let half = if uses_slots { self.slot_piece() } else { FREE_WINDOW_BYTES };
        let rounds = &mut Rounds {
            context,
            update,
            shared_gradients,
            shared_weights,
            half,
            step: shards.elements_in(STRIPE_BYTES).max(LINE / shards.sizes[1]),
            destination,
            sources: Vec::new(),
            copies: Vec::new(),
        };

        let mut windows = shards.windows(half);
        let mut stages = Stages { scatter: windows.next(), ..Stages::default() };
        loop {
            rounds.run(self, &stages);
            let Stages { scatter, mut fold, mut show, .. } = stages;
            if let Some(window) = &fold {
                rounds.update.apply(context, window)?;
                if scatter.is_none() && show.is_none() {
                    // The only window has nothing to take turns with, and saves a round.
                    show = fold.take();
                    rounds.run(self, &Stages { show: show.clone(), ..Stages::default() });
                }
            }
            if scatter.is_none() && fold.is_none() && show.is_none() {
                return Ok(());
            }
            stages = Stages { scatter: windows.next(), fold: scatter, show: fold, gather: show };
            if uses_slots {
                self.barrier(context)?;
            }
        }
    }
}

impl Rounds<'_, '_> {
    fn run(&mut self, memory: &mut SharedMemory, stages: &Stages) {
        self.plan(memory, stages);
        let (step, Update { reduced, reducer, shards, .. }) = (self.step, &mut self.update);
        let ours = stages.fold.as_ref().map_or(0..0, |it| shards.gradients(self.context.rank, it));
        let mut folds = reduced[..ours.len()].chunks_mut(step * shards.sizes[0]);
        let longest = shards.elements_in(self.half).min(shards.owners.share(0).len());
        // One more, for the copies that lag.
        for stripe in 0..=longest.div_ceil(step) {
            if let Some(reduced) = folds.next() {
                let (start, len) = (stripe * step * shards.sizes[0], reduced.len());
                // SAFETY: each source has this rank's window, and these bytes are yet to be overwritten.
                let part =
                    |it: &*const u8| Some(unsafe { slice::from_raw_parts(it.add(start), len) });
                reducer.fold(reduced, self.sources.iter().map(part), &mut memory.pointers);
            }
            // SAFETY: as `plan` says, and the fence follows. No copy reads what another wrote.
            self.copies.iter().for_each(|copy| unsafe { copy.copy(stripe) });
        }
        self.destination.fence();
    }

    /// Finds a round's addresses, which hold until the operands or the arena are next used. Each is of
    /// a window in this rank's buffers, in a peer's of the same length, or in half of a slot.
    fn plan(&mut self, memory: &mut SharedMemory, stages: &Stages) {
        let Self { context, half, step, .. } = *self;
        let shards = self.update.shards;
        let (gradients, weights) =
            (self.update.gradients.as_ptr(), self.update.weights.as_mut_ptr());
        let copy = |from: *const u8, into, len, size, lag, destination| {
            assert!(len <= half);
            Striped { from, into, len, stripe_bytes: step * size, lag, destination }
        };
        self.sources.clear();
        self.copies.clear();
        for peer in 0..context.size {
            let ours = stages.fold.as_ref().map(|it| shards.gradients(context.rank, it).start);
            if peer == context.rank {
                self.sources.extend(ours.map(|start| gradients.wrapping_add(start)));
                continue;
            }
            // It came from the peer, and goes back in the next round. It is idle if all is shared.
            let slot = memory.arena.outgoing(Some(peer), 2 * memory.slot_piece()).as_mut_ptr();
            let for_weights = slot.wrapping_add(half);
            let [gradient_size, weight_size] = shards.sizes;

            if let Some(shared) = &self.shared_gradients {
                self.sources
                    .extend(ours.map(|start| shared[peer].wrapping_add(start).cast_const()));
            } else {
                self.sources.extend(ours.map(|_| slot.cast_const()));
                self.copies.extend(stages.scatter.as_ref().map(|window| {
                    let theirs = shards.gradients(peer, window);
                    let from = gradients.wrapping_add(theirs.start);
                    copy(from, slot, theirs.len(), gradient_size, 0, Destination::Cache)
                }));
            }
            self.copies.extend(stages.gather.as_ref().map(|window| {
                let owner = if self.shared_weights.is_some() { context.rank } else { peer };
                let place = shards.weights(owner, window);
                let here = weights.wrapping_add(place.start);
                let (from, into) = match &self.shared_weights {
                    Some(shared) => (here, shared[peer].wrapping_add(place.start)),
                    None => (for_weights, here),
                };
                // Its stripes meet on cache lines, which are then written whole.
                copy(from, into, place.len(), weight_size, into.addr() % LINE, self.destination)
            }));
            if let (Some(window), None) = (&stages.show, &self.shared_weights) {
                let new = shards.weights(context.rank, window);
                let from = weights.wrapping_add(new.start);
                let show =
                    copy(from, for_weights, new.len(), weight_size, LINE, Destination::Cache);
                self.copies.push(show);
            }
        }
    }
}
