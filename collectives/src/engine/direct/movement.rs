//! The collectives that only move data, through an arena.

use super::{Direct, pieces, within};
use crate::Error;
use crate::engine::Context;
use crate::schedule::Parts;

impl Direct {
    pub(super) fn broadcast(
        &mut self,
        context: &Context<'_>,
        data: &mut [u8],
        root: usize,
    ) -> Result<(), Error> {
        for piece in pieces(data.len(), self.arena.capacity()) {
            let data = &mut data[piece];
            let shown = if context.rank == root { &*data } else { &[] };
            self.show(context, shown);
            let inboxes = self.collect(context, shown.len())?;
            if context.rank != root {
                data.copy_from_slice(inboxes.bytes(root, data.len()));
            }
        }
        Ok(())
    }

    /// To everyone, or to the root.
    pub(super) fn gather(
        &mut self,
        context: &Context<'_>,
        input: &[u8],
        output: &mut [u8],
        parts: Parts<'_>,
        root: Option<usize>,
    ) -> Result<(), Error> {
        let (own, keeps) =
            (parts.range(context.rank), root.is_none_or(|root| root == context.rank));
        for piece in pieces(parts.largest(context.size), self.arena.capacity()) {
            let (given, place) =
                (&input[within(0..input.len(), &piece)], within(own.clone(), &piece));
            let ours = if input.len() == own.len() { given } else { &output[place.clone()] };
            let shown = if root == Some(context.rank) { &[] } else { ours };
            let len = shown.len();
            self.show(context, shown);
            if keeps && !given.is_empty() {
                output[place].copy_from_slice(given);
            }
            let inboxes = self.collect(context, len)?;
            for peer in context.peers().filter(|_| keeps) {
                let theirs = &mut output[within(parts.range(peer), &piece)];
                theirs.copy_from_slice(inboxes.bytes(peer, theirs.len()));
            }
        }
        Ok(())
    }

    pub(super) fn scatter(
        &mut self,
        context: &Context<'_>,
        input: &[u8],
        output: &mut [u8],
        parts: Parts<'_>,
        root: usize,
    ) -> Result<(), Error> {
        let (slots, pieces) = self.slots(context.size, parts.largest(context.size));
        for piece in pieces {
            let place = within(0..output.len(), &piece);
            let ours = &mut output[place];
            if context.rank == root {
                self.deal(context, input, parts, slots, &piece);
                ours.copy_from_slice(&input[within(parts.range(root), &piece)]);
                self.collect(context, slots.len())?;
            } else {
                self.publish(context, 0);
                ours.copy_from_slice(slots.read(
                    self.collect(context, 0)?,
                    root,
                    context.rank,
                    ours.len(),
                ));
            }
        }
        Ok(())
    }

    pub(super) fn all_to_all(
        &mut self,
        context: &Context<'_>,
        input: &[u8],
        output: &mut [u8],
        send: Parts<'_>,
        receive: Parts<'_>,
    ) -> Result<(), Error> {
        let rank = context.rank;
        let longest = match send {
            Parts::Even(len) => len,
            Parts::Uneven(_) => self.compare_counts(context, send, receive)?,
        };
        let (slots, pieces) = self.slots(context.size, longest);
        for piece in pieces {
            self.deal(context, input, send, slots, &piece);
            output[within(receive.range(rank), &piece)]
                .copy_from_slice(&input[within(send.range(rank), &piece)]);
            let inboxes = self.collect(context, slots.len())?;
            for peer in context.peers() {
                let theirs = &mut output[within(receive.range(peer), &piece)];
                theirs.copy_from_slice(slots.read(inboxes, peer, rank, theirs.len()));
            }
        }
        Ok(())
    }

    /// Checks that peers send what this rank expects, and returns the longest part of any rank.
    fn compare_counts(
        &mut self,
        context: &Context<'_>,
        send: Parts<'_>,
        receive: Parts<'_>,
    ) -> Result<usize, Error> {
        let Context { rank, size, .. } = *context;
        let (len, mut longest) = (8 * (size + 1), send.largest(size));
        let lengths = (0..size).map(|peer| send.range(peer).len()).chain([longest]);
        for (word, length) in self.arena.boxes(len).1.as_chunks_mut().0.iter_mut().zip(lengths) {
            *word = (length as u64).to_ne_bytes();
        }
        self.publish(context, 0);
        let inboxes = self.collect(context, len)?;
        for peer in context.peers() {
            let word =
                |index: usize| u64::from_ne_bytes(inboxes.bytes(peer, len).as_chunks().0[index]);
            let expected = receive.range(peer).len();
            if word(rank) != expected as u64 {
                return Err(context.health.counts_differ(context.call, peer, word(rank), expected));
            }
            longest = longest.max(word(size) as usize);
        }
        Ok(longest)
    }
}
