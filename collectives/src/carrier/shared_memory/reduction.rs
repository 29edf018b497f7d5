//! The collectives that reduce, through an arena.

use rankwise_transport::shm::copy;

use super::{SharedMemory, Stop};
use crate::carrier::Context;
use crate::collective::Parts;
use crate::cut::{LINE, pieces, rounds, within};
use crate::reduce::Reducer;

/// Up to this many bytes read from peers, one round in which all fold everything beats two.
const FOLD_ALL_BYTES: usize = 32 << 10;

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
        if len * (size - 1) > FOLD_ALL_BYTES.min(self.piece()) {
            return self.fold_slices(context, root, reducer, data);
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

    /// Each rank is given one slice of each piece, and returns the result in the same slots.
    #[inline(never)]
    fn fold_slices(
        &mut self,
        context: &Context<'_>,
        root: Option<usize>,
        reducer: &Reducer,
        data: &mut [u8],
    ) -> Result<(), Stop> {
        let Context { rank, size, .. } = *context;
        for piece in pieces(0..data.len(), self.slot_piece() * size) {
            let (len, data) = (piece.len(), &mut data[piece]);
            let width = len.div_ceil(size * LINE) * LINE;
            let slice = |owner: usize| within(0..len, &Parts::Even(width).range(owner));
            for peer in context.peers() {
                let theirs = &data[slice(peer)];
                copy(theirs, &mut self.arena.outgoing(Some(peer), width)[..theirs.len()]);
            }
            self.publish(context, 0);
            self.wait_for_data(context)?;

            let mut ours = Some(&mut data[slice(rank)]);
            let mut slots = self.arena.slots(width).map(|slot| &mut slot[..slice(rank).len()]);
            let all =
                (0..size).filter_map(|peer| if peer == rank { ours.take() } else { slots.next() });
            reducer.fold_in_place(all, root, &mut self.pointers);
            drop(slots);
            self.publish(context, 0);
            self.wait_for_data(context)?;

            for peer in context.peers().filter(|_| root.is_none_or(|root| root == rank)) {
                let theirs = &mut data[slice(peer)];
                copy(&self.arena.incoming(peer, false, width)[..theirs.len()], theirs);
            }
        }
        Ok(())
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
        for piece in rounds(parts.largest(size), self.slot_piece()) {
            self.show_each(context, input, parts, &piece);
            self.wait_for_data(context)?;
            let (ours, place) =
                (&input[within(parts.range(rank), &piece)], within(0..output.len(), &piece));
            let source = |peer| {
                Some(if peer == rank { ours } else { self.arena.incoming(peer, false, ours.len()) })
            };
            reducer.fold(&mut output[place], (0..size).map(source), &mut self.pointers);
        }
        Ok(())
    }
}
