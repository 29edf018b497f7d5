//! Reduce-scatter along a ring, or by halving. The input is read only, so sums are kept in scratch.

use super::circulant::{Circle, Pattern, Slices, Window};
use super::emitter::{Emitter, pipeline};
use super::step::{Span, Step};
use super::tuning::segment_count;
use crate::collective::Parts;

pub(super) fn emit<'a>(e: &mut Emitter<'a>, pattern: Pattern, parts: Parts<'a>) {
    let (circle, nodes) = (Circle::new(e, pattern), e.nodes);
    let segments = match pattern {
        Pattern::Ring => segment_count(parts.largest(nodes.ranks) * nodes.widest(), e.piece),
        Pattern::Halving => segment_count(
            parts.total(nodes.ranks),
            pattern.segment_bytes(e.piece, e.nodes.count, e.elements),
        ),
    };
    let slices = Slices::new(e, circle, parts, segments);
    let (rank, own_start) = (e.rank, parts.range(e.rank).start);
    // A ring meets its own block only in the last round, so a lone rank can sum it in place.
    let sums_in_output = pattern == Pattern::Ring && e.team.size() == 1 && e.growth == 1;

    pipeline(segments, circle.rounds, |segment, round| {
        let own = slices.of_rank(segment, rank);
        let output = Span::output(own.start - own_start..own.end - own_start);
        let sums = |e: &Emitter, window: Window| {
            if sums_in_output && window.offset == 0 {
                return output;
            }
            let before = || slices.bytes(segment, window.before());
            e.room(pattern.sums_start(e, segment, window, before), slices.bytes(segment, window))
        };
        let slot = |e: &Emitter, window| {
            e.room(pattern.slot_start(segment), slices.bytes(segment, window))
        };
        let load = |e: &mut Emitter, window| {
            let all = sums(e, window);
            let mut start = all.start;
            for from in slices.runs(segment, window).map(Span::input) {
                let len = from.len * e.growth;
                e.begin(from, Span { start, len, ..all });
                start += len;
            }
            e.collect(all);
        };

        if round > 0 {
            let received = circle.scatter_round(round - 1).received;
            e.reduce(slot(e, received), sums(e, received));
        }
        if round < circle.rounds {
            let next = circle.scatter_round(round);
            if round == 0 {
                load(e, next.sent);
            }
            e.send(next.to, sums(e, next.sent));
            e.receive(next.from, slot(e, next.received));
            load(e, next.fresh);
        } else {
            let sums = sums(e, Window::OWN);
            // Wide sums are rounded into the slot, which has had its last arrival.
            let rounded = Span::scratch(pattern.slot_start(segment), sums.len / e.growth);
            let block = if e.growth == 1 { sums } else { rounded };
            e.finish(sums, block);
            if !sums_in_output {
                hand_out(e, &slices, segment, block, output);
            }
        }
    });
}

/// Moves each slice of the leader's finished `block` to the `output` of its rank.
fn hand_out(e: &mut Emitter, slices: &Slices, segment: usize, block: Span, output: Span) {
    if !e.leads() {
        return e.step(Step::Receive { from: e.team.rank(0), into: output });
    }
    let mut start = block.start;
    for rank in slices.ranks(Window::OWN) {
        let from = Span::scratch(start, slices.of_rank(segment, rank).len());
        e.step(match rank == e.rank {
            true => Step::Copy { from, into: output },
            false => Step::Send { to: rank, from },
        });
        start += from.len;
    }
}
