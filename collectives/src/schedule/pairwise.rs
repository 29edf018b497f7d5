//! Direct exchanges between ranks, whatever their hosts.

use std::ops::Range;

use super::batch::pipeline;
use super::emitter::Emitter;
use super::step::{Span, Step};
use super::tuning::{SPARE_SLOT, fold_piece_bytes, folds_whole, segment_count};
use crate::collective::Parts;
use crate::cut::Cut;

/// Whom one of `count` sends to and receives from, round by round. In each, all have different targets.
pub(super) fn shifts(me: usize, count: usize) -> impl Iterator<Item = (usize, usize)> {
    let after = (me + 1..count).chain(0..me);
    after.clone().zip(after.rev())
}

/// An all-reduce, or a reduce to `root`: each rank folds a block and sends it to whoever wants it.
/// A short tensor is instead folded whole by each rank that wants it, which saves a round.
pub(super) fn reduce(e: &mut Emitter, len: usize, root: Option<usize>) {
    let (me, ranks) = (e.rank, e.nodes.ranks);
    let wants = |rank: usize| root.is_none_or(|root| root == rank);
    if ranks == 1 {
        return e.step(Step::Finish(Span::output(0..len)));
    } else if folds_whole(e.piece, len, ranks) {
        let block = |rank| Span::output(0..if wants(rank) { len } else { 0 });
        swap_blocks(e, block);
        return fold(e, block(me));
    }

    let segments = segment_count(len, fold_piece_bytes(e.piece, ranks, e.elements.size) * ranks);
    let cut = Cut::new(0..len, segments, e.elements.size);
    pipeline(e, segments, 2, |e, round| {
        let blocks = Cut::new(cut.share(e.segment), ranks, e.elements.size);
        let block = |rank| Span::output(blocks.share(rank));
        if round == 0 {
            swap_blocks(e, block);
        } else if round == 1 {
            let mut result = block(me);
            if !wants(me) {
                result = Span::scratch(SPARE_SLOT, result.len);
            }
            fold(e, result);
            for (to, from) in shifts(e.rank, e.nodes.ranks) {
                if wants(to) {
                    e.step(Step::Send { to, from: result });
                }
                if wants(me) {
                    e.step(Step::Receive { from, into: block(from) });
                }
            }
        }
    });
}

pub(super) fn reduce_scatter(e: &mut Emitter, parts: Parts) {
    let (ranks, element_size) = (e.nodes.ranks, e.elements.size);
    let segments =
        segment_count(parts.largest(ranks), fold_piece_bytes(e.piece, ranks, e.elements.size));
    pipeline(e, segments, 1, |e, round| {
        let segment = e.segment;
        let slice = |part: Range<usize>| Cut::new(part, segments, element_size).share(segment);
        if round == 0 {
            swap_blocks(e, |rank| Span::input(slice(parts.range(rank))));
        } else {
            fold(e, Span::output(slice(0..parts.range(e.rank).len())));
        }
    });
}

/// Lines up every rank's version of this rank's block in the bank.
fn swap_blocks(e: &mut Emitter, block: impl Fn(usize) -> Span) {
    let (own, bank) = (block(e.rank), e.bank);
    let slot = |rank: usize| Span::scratch(bank + rank * own.len, own.len);
    for (to, from) in shifts(e.rank, e.nodes.ranks) {
        e.step(Step::Send { to, from: block(to) });
        e.step(Step::Receive { from, into: slot(from) });
    }
    e.step(Step::Copy { from: own, into: slot(e.rank) });
}

fn fold(e: &mut Emitter, into: Span) {
    let first = Span::scratch(e.bank, into.len);
    e.step(Step::Fold { first, count: e.nodes.ranks, into });
}

pub(super) fn all_gather(e: &mut Emitter, parts: Parts) {
    for (to, from) in shifts(e.rank, e.nodes.ranks) {
        e.step(Step::Send { to, from: Span::output(parts.range(e.rank)) });
        e.step(Step::Receive { from, into: Span::output(parts.range(from)) });
    }
}

// The rest have exactly one transfer for each pair, even an empty one, which carries the header.

pub(super) fn all_to_all(e: &mut Emitter, send: Parts, receive: Parts) {
    for (to, from) in shifts(e.rank, e.nodes.ranks) {
        e.always(Step::Send { to, from: Span::input(send.range(to)) });
        e.always(Step::Receive { from, into: Span::output(receive.range(from)) });
    }
    let (from, into) = (Span::input(send.range(e.rank)), Span::output(receive.range(e.rank)));
    e.step(Step::Copy { from, into });
}

pub(super) fn gather(e: &mut Emitter, parts: Parts, root: usize) {
    let own = Span::input(0..parts.range(e.rank).len());
    if e.rank != root {
        return e.always(Step::Send { to: root, from: own });
    }
    for (from, _) in shifts(e.rank, e.nodes.ranks) {
        e.always(Step::Receive { from, into: Span::output(parts.range(from)) });
    }
    e.step(Step::Copy { from: own, into: Span::output(parts.range(root)) });
}

pub(super) fn scatter(e: &mut Emitter, parts: Parts, root: usize) {
    let own = Span::output(0..parts.range(e.rank).len());
    if e.rank != root {
        return e.always(Step::Receive { from: root, into: own });
    }
    for (to, _) in shifts(e.rank, e.nodes.ranks) {
        e.always(Step::Send { to, from: Span::input(parts.range(to)) });
    }
    e.step(Step::Copy { from: Span::input(parts.range(root)), into: own });
}
