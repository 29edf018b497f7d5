//! Reduce-scatter along a ring, or by halving. The input is read only, so sums are kept in scratch.

use super::circulant::{Circle, Pattern, Slices, Window};
use super::emitter::{Emitter, pipeline};
use super::tuning::{LANE_BYTES, SLOT_BYTES, lane, segment_count};
use super::{Parts, Span, Step};

pub(super) fn emit<'a>(e: &mut Emitter<'a>, pattern: Pattern, parts: Parts<'a>) {
    let (circle, nodes) = (Circle::new(e, pattern), e.nodes);
    let segments = match pattern {
        Pattern::Ring => segment_count(parts.largest(nodes.ranks) * nodes.widest(), e.piece),
        Pattern::Halving => {
            segment_count(parts.total(nodes.ranks), pattern.segment_bytes(e.piece, nodes.count))
        }
    };
    let slices = Slices::new(e, circle, parts, segments);
    let (rank, own_start) = (e.rank, parts.range(e.rank).start);
    // A ring meets its own block only in the last round, so a lone rank can sum it in place.
    let sums_in_output = pattern == Pattern::Ring && e.team.size() == 1;

    pipeline(segments, circle.rounds, |segment, round| {
        let own = slices.of_rank(segment, rank);
        let output = Span::output(own.start - own_start..own.end - own_start);
        let sums = |window: Window| {
            let start = match pattern {
                Pattern::Ring if sums_in_output && window.offset == 0 => return output,
                // One block is summed while the one before it is still being sent.
                Pattern::Ring => window.offset % 2 * SLOT_BYTES,
                Pattern::Halving => slices.bytes(segment, window.before()),
            };
            Span::scratch(lane(segment) + start, slices.bytes(segment, window))
        };
        let slot = |window| {
            let start = if pattern == Pattern::Ring { 2 * SLOT_BYTES } else { LANE_BYTES / 2 };
            Span::scratch(lane(segment) + start, slices.bytes(segment, window))
        };
        let load = |e: &mut Emitter, window| {
            let mut into = sums(window);
            for from in slices.runs(segment, window).map(Span::input) {
                e.step(Step::Copy { from, into: Span { len: from.len, ..into } });
                into.start += from.len;
            }
            e.load(sums(window));
        };

        if round > 0 {
            let received = circle.scatter_round(round - 1).received;
            e.reduce(slot(received), sums(received));
        }
        if round < circle.rounds {
            let next = circle.scatter_round(round);
            if round == 0 {
                load(e, next.sent);
            }
            e.send(next.to, sums(next.sent));
            e.receive(next.from, slot(next.received));
            load(e, next.fresh);
        } else {
            e.finish(sums(Window::OWN));
            if !sums_in_output {
                hand_out(e, &slices, segment, sums(Window::OWN), output);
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
