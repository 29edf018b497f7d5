//! Reduce-scatter along a ring, or by halving. The input is read only, so sums are kept in scratch.

use super::batch::{pipeline, splits};
use super::circulant::{Circle, Pattern, Slices, Window};
use super::emitter::Emitter;
use super::step::{Span, Step};
use super::team::load;
use super::tuning::segment_count;
use crate::collective::Parts;

pub(super) fn emit<'a>(e: &mut Emitter<'a>, pattern: Pattern, parts: Parts<'a>) {
    let (circle, nodes) = (Circle::new(e, pattern), e.nodes);
    let (len, limit) = match pattern {
        Pattern::Ring => (parts.largest(nodes.ranks) * nodes.widest(), e.piece),
        Pattern::Halving => {
            (parts.total(nodes.ranks), pattern.segment_bytes(e.piece, nodes.count, e.elements))
        }
    };
    let segments = segment_count(len, limit);
    // Halving's messages shrink each round, so they are short enough as they are.
    let splits = if pattern == Pattern::Ring { splits(e, segments, len / segments) } else { 1 };
    // Slices are sent back to back, so more cuts serve as well as splits, and keep blocks even.
    let slices = Slices::new(e, circle, parts, segments * splits, 1);
    let (rank, own_start) = (e.rank, parts.range(e.rank).start);
    // A ring meets its own block only in the last round, so a lone rank can sum it in place.
    let sums_in_output = pattern == Pattern::Ring && e.team.size() == 1 && e.growth == 1;

    let output = |segment| {
        let own = slices.of_rank(segment, rank);
        Span::output(own.start - own_start..own.end - own_start)
    };
    let sums = |e: &Emitter, segment, window: Window| {
        if sums_in_output && window.offset == 0 {
            return output(segment);
        }
        let before = || slices.bytes(segment, window.before());
        e.room(pattern.sums_start(e, window, before), slices.bytes(segment, window))
    };
    let slot = |e: &Emitter, window| e.room(pattern.slot_start(e), slices.bytes(e.segment, window));
    let load = |e: &mut Emitter, window| {
        let runs = |segment| slices.runs(segment, window).map(Span::input);
        load(e, |e, segment| (runs(segment), sums(e, segment, window)));
    };

    pipeline(e, segments * splits, circle.rounds, |e, round| {
        let segment = e.segment;
        if round > 0 {
            let received = circle.scatter_round(round - 1).received;
            e.reduce(slot(e, received), sums(e, segment, received));
        }
        if round < circle.rounds {
            let next = circle.scatter_round(round);
            if round == 0 {
                load(e, next.sent);
            }
            e.send(next.to, sums(e, segment, next.sent));
            e.receive(next.from, slot(e, next.received));
            load(e, next.fresh);
        } else {
            let sums = sums(e, segment, Window::OWN);
            // Wide sums are rounded into the slot, which has had its last arrival.
            let rounded = Span::scratch(pattern.slot_start(e), sums.len / e.growth);
            let block = if e.growth == 1 { sums } else { rounded };
            e.finish(sums, block);
            if !sums_in_output {
                hand_out(e, block, |rank| slices.of_rank(segment, rank).len(), output);
            }
        }
    });
}

/// Moves each slice of a leader's finished `block` to its rank's `output` for that segment.
/// The slices lie in the order of the node's ranks, and `len` gives a rank's.
pub(super) fn hand_out(
    e: &mut Emitter,
    mut block: Span,
    len: impl Fn(usize) -> usize,
    output: impl Fn(usize) -> Span,
) {
    for (from, segment) in e.other_leaders() {
        e.step(Step::Receive { from, into: output(segment) });
    }
    if !e.leads() {
        return;
    }
    let segment = e.segment;
    for rank in e.nodes.members(e.node..e.node + 1) {
        let from = block.split_off_front(len(rank));
        e.step(match rank == e.rank {
            true => Step::Copy { from, into: output(segment) },
            false => Step::Send { to: rank, from },
        });
    }
}
