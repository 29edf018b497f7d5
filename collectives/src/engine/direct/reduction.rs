//! The collectives that reduce, through an arena.

use std::ops::Range;

use super::{Direct, LINE, pieces, within};
use crate::Error;
use crate::engine::Context;
use crate::reduce::{Pointers, Reducer};
use crate::schedule::Parts;

/// Up to this many bytes read from peers, one meeting in which all fold everything beats two.
const FOLD_ALL_BYTES: usize = 16 << 10;

impl Direct {
    /// To everyone, or to the root.
    #[inline]
    pub(super) fn reduce(
        &mut self,
        context: &Context<'_>,
        data: &mut [u8],
        root: Option<usize>,
        reducer: &Reducer,
        pointers: &mut Pointers,
    ) -> Result<(), Error> {
        let keeps = root.is_none_or(|root| root == context.rank);
        if context.size > 2 && data.len() * (context.size - 1) > FOLD_ALL_BYTES {
            return self.fold_slices(context, data, keeps, reducer, pointers);
        }
        for piece in pieces(data.len(), self.arena.capacity()) {
            let data = &mut data[piece];
            let (len, shown) = (data.len(), if root == Some(context.rank) { &[] } else { &*data });
            self.show(context, shown);
            let inboxes = self.collect(context, shown.len())?;
            if keeps {
                let sources = (0..context.size)
                    .map(|rank| (rank != context.rank).then(|| inboxes.bytes(rank, len)));
                reducer.fold(data, None, sources, pointers);
            }
        }
        Ok(())
    }

    /// Each rank folds one slice of each piece. An outbox holds, by slice, what its owner contributes
    /// to the others' slices of this piece, and in its own slice the result for the piece before.
    fn fold_slices(
        &mut self,
        context: &Context<'_>,
        data: &mut [u8],
        keeps: bool,
        reducer: &Reducer,
        pointers: &mut Pointers,
    ) -> Result<(), Error> {
        let Context { rank, size, .. } = *context;
        let width =
            (self.arena.capacity() / size / LINE).min(data.len().div_ceil(size * LINE)) * LINE;
        let (len, total) = (width * size, data.len());
        let slice = |piece: usize, owner: usize| {
            let start = piece * len + owner * width;
            within(0..total, &(start..start + width))
        };
        let slot = |owner: usize, slice: &Range<usize>| owner * width..owner * width + slice.len();
        for piece in 0..=total.div_ceil(len) {
            let (inboxes, outbox) = self.arena.boxes(len);
            if piece > 0 {
                let ours = slice(piece - 1, rank);
                let (result, data) = (&mut outbox[slot(rank, &ours)], &mut data[ours.clone()]);
                let theirs = (0..size).map(|peer| {
                    (peer != rank).then(|| &inboxes.bytes(peer, len)[slot(rank, &ours)])
                });
                if keeps {
                    reducer.fold(data, Some(result), theirs, pointers);
                } else {
                    reducer.fold(
                        result,
                        None,
                        theirs.map(|theirs| theirs.or(Some(&*data))),
                        pointers,
                    );
                }
            }
            for (peer, theirs) in context.peers().map(|peer| (peer, slice(piece, peer))) {
                outbox[slot(peer, &theirs)].copy_from_slice(&data[theirs]);
            }
            self.publish(context, 0);
            let inboxes = self.collect(context, len)?;
            for peer in context.peers().filter(|_| keeps && piece > 0) {
                let theirs = slice(piece - 1, peer);
                data[theirs.clone()]
                    .copy_from_slice(&inboxes.bytes(peer, len)[slot(peer, &theirs)]);
            }
        }
        Ok(())
    }

    pub(super) fn reduce_scatter(
        &mut self,
        context: &Context<'_>,
        input: &[u8],
        output: &mut [u8],
        parts: Parts<'_>,
        reducer: &Reducer,
        pointers: &mut Pointers,
    ) -> Result<(), Error> {
        let Context { rank, size, .. } = *context;
        let (slots, pieces) = self.slots(size, parts.largest(size));
        for piece in pieces {
            self.deal(context, input, parts, slots, &piece);
            let inboxes = self.collect(context, slots.len())?;
            let (ours, place) =
                (&input[within(parts.range(rank), &piece)], within(0..output.len(), &piece));
            let source = |peer| {
                if peer == rank { ours } else { slots.read(inboxes, peer, rank, ours.len()) }
            };
            reducer.fold(&mut output[place], None, (0..size).map(source).map(Some), pointers);
        }
        Ok(())
    }
}
