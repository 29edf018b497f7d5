//! The collectives that reduce, through an arena.
//!
//! In a long all-reduce every rank folds one slice of each piece. In a short one where ranks arrive
//! in a tree, the last rank folds for all. It reads every rank's data itself, because partial sums
//! up the tree would change the order of the fold.

use std::ops::Range;

use rankwise_transport::shm::{Arena, Destination, copy};

use super::{SharedMemory, Stop};
use crate::carrier::Context;
use crate::collective::Parts;
use crate::cut::{LINE, pieces, within};
use crate::reduce::Reducer;

/// Up to this many bytes read from peers, one round in which a rank folds everything beats two.
const FOLD_ALL_BYTES: usize = 32 << 10;
/// Where ranks share cores, the second round costs each of them as much as folding this.
const CROWDED_FOLD_ALL_BYTES: usize = 8 << 10;
/// Where ranks share cores, and all their data is this long, a piece leaves the cache between its rounds.
const CROWDED_STREAMED_BYTES: usize = 48 << 20;

impl SharedMemory {
    /// To everyone, or to the root.
    #[inline]
    pub(super) fn reduce(
        &mut self,
        context: &Context<'_>,
        root: Option<usize>,
        reducer: &Reducer,
        data: &mut [u8],
    ) -> Result<(), Stop> {
        let (Context { rank, size, .. }, len) = (*context, data.len());
        let has_tree = self.arena.has_tree();
        if len * (size - 1) > FOLD_ALL_BYTES
            && !(has_tree && self.is_crowded && len <= CROWDED_FOLD_ALL_BYTES)
        {
            return self.reduce_long(context, root, reducer, data);
        } else if has_tree && root.is_none() {
            return self.fold_once(context, reducer, data);
        }
        self.show_all(context, if root == Some(rank) { &[] } else { data });
        self.wait_for_data(context)?;
        if root.is_none_or(|root| root == rank) {
            let sources =
                (0..size).map(|peer| (peer != rank).then(|| self.arena.incoming(peer, true, len)));
            reducer.fold(data, sources, &mut self.pointers);
        }
        Ok(())
    }

    /// The rank that closes the round folds for all. Partial sums up the tree would round differently.
    #[inline(never)]
    fn fold_once(
        &mut self,
        context: &Context<'_>,
        reducer: &Reducer,
        data: &mut [u8],
    ) -> Result<(), Stop> {
        let len = data.len();
        Destination::Cache.copy(data, self.arena.outgoing(None, len));
        let fold = &mut |arena: &Arena, result: &mut [u8]| {
            let sources = (0..context.size).map(|peer| Some(arena.incoming(peer, true, len)));
            reducer.fold(result, sources, &mut self.pointers);
        };
        self.arena.publish_and_combine(&super::stamp(context, 0), len, fold);
        self.wait_for_data(context)?;
        Destination::Cache.copy(self.arena.combined(len), data);
        Ok(())
    }

    #[inline(never)]
    fn reduce_long(
        &mut self,
        context: &Context<'_>,
        root: Option<usize>,
        reducer: &Reducer,
        data: &mut [u8],
    ) -> Result<(), Stop> {
        let lanes = self.open_lanes(context, data.len())?;
        let is_cold = self.is_crowded && data.len() >= CROWDED_STREAMED_BYTES / context.size;
        let destination = if is_cold { Destination::Memory } else { Destination::Cache };
        self.in_lanes(context, (lanes, data.len()), data, &|lane, _, data| {
            if lane.is_crowded && lane.arena.has_tree() && root.is_none() {
                lane.fold_pipelined(context, reducer, data, destination)
            } else {
                lane.fold_slices(context, root, reducer, data, destination)
            }
        })
    }

    /// For many ranks on few cores, where a rank finds its slots gone from the cache in every round.
    ///
    /// So one round does three pieces: it hands out one, folds the one before, and fetches the results
    /// of a third. Those lie in outboxes, which the ranks of a core fetch once between them.
    fn fold_pipelined(
        &mut self,
        context: &Context<'_>,
        reducer: &Reducer,
        mut data: &mut [u8],
        destination: Destination,
    ) -> Result<(), Stop> {
        let Context { rank, size, .. } = *context;
        let slice = |piece: &[u8], owner| slice(piece.len(), size, owner);
        let [mut folded, mut fetched]: [&mut [u8]; 2] = Default::default();
        loop {
            let given = split_off_last(&mut data, self.slot_piece() * size);
            let ours = slice(folded, rank);
            if let len @ 1.. = ours.len() {
                let ours = &mut folded[ours];
                let theirs = |peer| (peer != rank).then(|| self.arena.incoming(peer, false, len));
                reducer.fold(ours, (0..size).map(theirs), &mut self.pointers);
                copy(ours, self.arena.outgoing(None, len));
            }
            for peer in context.peers() {
                let (from, into) = (&given[slice(given, peer)], slice(fetched, peer));
                let (slot, result) = self.arena.slot_and_outbox(peer, from.len(), into.len());
                destination.relay(from, slot, Some(result), &mut fetched[into]);
            }
            if given.is_empty() && folded.is_empty() {
                return Ok(());
            }
            self.publish(context, 0);
            self.wait_for_data(context)?;
            (folded, fetched) = (given, folded);
        }
    }

    /// Each rank is given one slice of each piece, and returns the result in the same slots.
    fn fold_slices(
        &mut self,
        context: &Context<'_>,
        root: Option<usize>,
        reducer: &Reducer,
        mut data: &mut [u8],
        destination: Destination,
    ) -> Result<(), Stop> {
        let Context { rank, size, .. } = *context;
        let (gets, piece_len) = (root.is_none_or(|root| root == rank), self.slot_piece() * size);
        let width = |len| width(len, size);
        let slice = |len, owner| slice(len, size, owner);
        let mut folded: &mut [u8] = &mut [];
        loop {
            let piece = split_off_last(&mut data, piece_len);
            let (len, folded_len) = (piece.len(), folded.len());
            for peer in context.peers() {
                let slot = self.arena.outgoing(Some(peer), width(len.max(folded_len)));
                destination.relay(
                    &piece[slice(len, peer)],
                    slot,
                    None,
                    &mut folded[slice(folded_len, peer)],
                );
            }
            if piece.is_empty() {
                return Ok(());
            }
            self.publish(context, 0);
            self.wait_for_data(context)?;

            let mut ours = Some(&mut piece[slice(len, rank)]);
            let mut slots =
                self.arena.slots(width(len)).map(|it| &mut it[..slice(len, rank).len()]);
            let all =
                (0..size).filter_map(|peer| if peer == rank { ours.take() } else { slots.next() });
            reducer.fold_in_place(all, root, &mut self.pointers);
            drop(slots);
            self.publish(context, 0);
            self.wait_for_data(context)?;
            if gets {
                folded = piece;
            }
        }
    }

    pub(super) fn reduce_scatter(
        &mut self,
        context: &Context<'_>,
        parts: Parts<'_>,
        reducer: &Reducer,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Stop> {
        let Context { rank, size, .. } = *context;
        // Even nothing takes a round, to be agreed on.
        let longest = parts.largest(size).max(1);
        let lanes = self.open_lanes(context, parts.total(size))?;
        self.in_lanes(
            context,
            (lanes, longest),
            output,
            &|lane, share: Range<usize>, mut output| {
                for piece in pieces(share, lane.slot_piece()) {
                    lane.show_each(context, input, parts, &piece);
                    lane.wait_for_data(context)?;
                    let ours = &input[within(parts.range(rank), &piece)];
                    let theirs = |peer| lane.arena.incoming(peer, false, ours.len());
                    let sources =
                        (0..size).map(|peer| Some(if peer == rank { ours } else { theirs(peer) }));
                    let target = output.split_off_mut(..ours.len()).unwrap_or_default();
                    reducer.fold(target, sources, &mut lane.pointers);
                }
                Ok(())
            },
        )
    }

    /// The lanes for a tensor of `bytes`. Before any but the first is used, ranks compare their calls.
    #[inline]
    fn open_lanes(&mut self, context: &Context<'_>, bytes: usize) -> Result<usize, Stop> {
        let lanes = self.lanes_for(bytes);
        if lanes > 1 {
            self.publish(context, 0);
            self.wait_for_data(context)?;
        }
        Ok(lanes)
    }
}

/// Of each rank's slice of a piece.
#[inline]
fn width(piece_len: usize, ranks: usize) -> usize {
    piece_len.div_ceil(ranks * LINE).max(1) * LINE
}

#[inline]
fn slice(piece_len: usize, ranks: usize, owner: usize) -> Range<usize> {
    within(0..piece_len, &Parts::Even(width(piece_len, ranks)).range(owner))
}

/// Pieces go from last to first. The end of what a program has just written is still in the cache, and
/// the start then is when it reads the result.
#[inline]
fn split_off_last<'a>(data: &mut &'a mut [u8], piece_len: usize) -> &'a mut [u8] {
    let start = data.len().saturating_sub(1) / piece_len * piece_len;
    data.split_off_mut(start..).unwrap_or_default()
}
