//! Collectives on shared buffers, which peers read and write where they lie.
#![allow(unsafe_code)]

use std::ops::Range;
use std::{ptr, slice};

use rankwise_transport::shm::copy;

use super::SharedMemory;
use super::exposure::MIN_BYTES;
use crate::Error;
use crate::carrier::{Context, Pass};
use crate::cut::{Cut, LINE};
use crate::kind::Kind;
use crate::reduce::{Pointers, Reducer};

impl SharedMemory {
    /// Runs the pass if all ranks' data lies in one shared buffer, and says whether it did.
    pub(super) fn run_without_copies(
        &mut self,
        context: &Context<'_>,
        pass: &mut Pass<'_>,
    ) -> Result<bool, Error> {
        let (collective, rank) = (&pass.collective, context.rank);
        let given = match collective.kind {
            Kind::Gather | Kind::Scatter => return Ok(false),
            _ if collective.has_private_counts() => return Ok(false),
            _ if pass.input.is_empty() => &pass.output[collective.target(rank, rank)],
            _ => pass.input,
        };
        // SAFETY: peers write only an all-reduce's output, which is borrowed exclusively.
        let expose = || unsafe { self.windows.expose(given, collective.kind == Kind::AllReduce) };
        let Some(exposure) = (given.len() >= MIN_BYTES).then(expose).flatten() else {
            return Ok(false);
        };
        self.publish(context, exposure.place);
        self.wait_for_all(context)?;
        let place = |peer| self.arena.stamp(peer)[4];
        // Ranks with plain buffers brought data, and start over when they see a place.
        let all_share = context.peers().all(|peer| exposure.is_beside(place(peer)));
        if all_share {
            let locate = |peer, bytes| exposure.locate(context, (peer, place(peer)), bytes);
            if pass.reducer.is_some() {
                let len = plan_fold(context, pass, locate, &mut self.pointers)?;
                // SAFETY: the buffers stay exposed until the round below.
                pass.reducer.inspect(|reducer| unsafe { self.fold_planned(context, reducer, len) });
            } else {
                pull(context, pass, locate)?;
            }
            self.barrier(context)?;
        }
        exposure.end();
        Ok(all_share)
    }

    /// # Safety
    /// The pointers are to `len` bytes that no other rank writes, and that none reads if this one does.
    unsafe fn fold_planned(&mut self, context: &Context<'_>, reducer: &Reducer, len: usize) {
        let Pointers { sources, targets } = &self.pointers;
        match self.lanes_for(len * context.size) {
            _ if len == 0 => {}
            // SAFETY: the caller's promise.
            1 => unsafe { reducer.fold_raw(sources, targets, len, true) },
            lanes => {
                let sources = Vec::from_iter(sources.iter().map(|it| it.expose_provenance()));
                let targets = Vec::from_iter(targets.iter().map(|it| it.expose_provenance()));
                let _never_fails = self.in_lanes(context, (lanes, len), &mut [], &|_, share, _| {
                    let at =
                        |start: &usize| ptr::with_exposed_provenance_mut::<u8>(start + share.start);
                    let sources = Vec::from_iter(sources.iter().map(|it| at(it).cast_const()));
                    let targets = Vec::from_iter(targets.iter().map(at));
                    // SAFETY: the same, and each thread has other bytes.
                    unsafe { reducer.fold_raw(&sources, &targets, share.len(), true) };
                    Ok(())
                });
            }
        }
    }
}

/// Copies what this rank gets. `locate` finds bytes of what a peer has exposed.
fn pull(
    context: &Context<'_>,
    Pass { collective, input, output, .. }: &mut Pass<'_>,
    locate: impl Fn(usize, Range<usize>) -> Result<*mut u8, Error>,
) -> Result<(), Error> {
    let rank = context.rank;
    for sender in collective.senders(context.size) {
        let source = collective.source(sender, rank);
        let into = &mut output[collective.target(sender, rank)];
        if sender != rank {
            // SAFETY: the peer has exposed these bytes, which nobody writes in such a collective.
            copy(unsafe { slice::from_raw_parts(locate(sender, source)?, into.len()) }, into);
        } else if !input.is_empty() {
            into.copy_from_slice(&input[source]);
        }
    }
    Ok(())
}

/// Points at this rank's share of everyone's data, and at its output or, in an all-reduce, everyone's.
/// Returns the share's length.
fn plan_fold(
    context: &Context<'_>,
    Pass { collective, input, output, .. }: &mut Pass<'_>,
    locate: impl Fn(usize, Range<usize>) -> Result<*mut u8, Error>,
    Pointers { sources, targets }: &mut Pointers,
) -> Result<usize, Error> {
    let Context { rank, size, .. } = *context;
    if !collective.writes(rank) {
        return Ok(0);
    }
    let is_for_all = collective.kind == Kind::AllReduce;
    let share = match is_for_all {
        true => Cut::new(0..output.len(), size, LINE).share(rank),
        false => collective.source(rank, rank),
    };
    let into = output.as_mut_ptr();
    let ours = if input.is_empty() { into } else { input.as_ptr().cast_mut() };
    sources.clear();
    targets.clear();
    for peer in 0..size {
        let start = match peer == rank {
            true => ours.wrapping_add(share.start),
            false => locate(peer, share.clone())?,
        };
        sources.push(start);
        targets.extend(is_for_all.then_some(start));
    }
    targets.extend((!is_for_all).then_some(into));
    Ok(share.len())
}
