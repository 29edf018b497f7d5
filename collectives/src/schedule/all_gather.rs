//! All-gather along a ring, or by doubling what each node holds.

use super::circulant::{Circle, Pattern, Slices, Window};
use super::emitter::{Emitter, pipeline};
use super::step::{Span, Step};
use super::tuning;
use crate::collective::Parts;

pub(super) fn emit<'a>(e: &mut Emitter<'a>, pattern: Pattern, parts: Parts<'a>) {
    let (circle, ranks) = (Circle::new(e, pattern), e.nodes.ranks);
    let packs = tuning::packs_parts(e.piece, parts.total(ranks), ranks, e.nodes.interleaved());
    if packs && pattern == Pattern::Halving {
        packed(e, circle, parts);
    } else {
        in_place(e, circle, parts);
    }
}

fn in_place<'a>(e: &mut Emitter<'a>, circle: Circle, parts: Parts<'a>) {
    let segments = tuning::segment_count(parts.largest(e.nodes.ranks), e.piece);
    let slices = Slices::new(e, circle, parts, segments);

    pipeline(segments, circle.rounds, |segment, round| {
        let spans = |window| slices.runs(segment, window).map(Span::output);
        if round == 0 {
            for rank in slices.ranks(Window::OWN) {
                let slice = Span::output(slices.of_rank(segment, rank));
                collect(e, rank, slice, slice);
            }
        }
        if round < circle.rounds {
            let next = circle.gather_round(round);
            e.exchange((next.to, spans(next.sent)), (next.from, spans(next.received)));
        }
        if e.team.size() > 1 {
            spans(circle.gathered(round)).for_each(|span| e.deliver(span));
        }
    });
}

/// Bruck's form: blocks lie in scratch from the node's own on, so every window is one message.
fn packed<'a>(e: &mut Emitter<'a>, circle: Circle, parts: Parts<'a>) {
    let slices = Slices::new(e, circle, parts, 1);
    let span =
        |window: Window| Span::scratch(slices.bytes(0, window.before()), slices.bytes(0, window));

    let mut start = 0;
    for rank in slices.ranks(Window::OWN) {
        let from = Span::output(parts.range(rank));
        let into = Span::scratch(start, from.len);
        if rank == e.rank && e.leads() {
            e.step(Step::Copy { from, into });
        }
        collect(e, rank, from, into);
        start += from.len;
    }
    if e.leads() {
        for next in (0..circle.rounds).map(|round| circle.gather_round(round)) {
            e.send(next.to, span(next.sent));
            e.receive(next.from, span(next.received));
        }
    }
    e.deliver(Span::scratch(0, parts.total(e.nodes.ranks)));

    let mut start = 0;
    for into in slices.runs(0, Window { offset: 0, count: e.nodes.count }).map(Span::output) {
        e.step(Step::Copy { from: Span::scratch(start, into.len), into });
        start += into.len;
    }
}

/// Moves a span from `rank`, if that is a follower, to the leader.
fn collect(e: &mut Emitter, rank: usize, from: Span, into: Span) {
    match (e.leads(), rank == e.rank) {
        (true, false) => e.step(Step::Receive { from: rank, into }),
        (false, true) => e.step(Step::Send { to: e.team.rank(0), from }),
        _ => {}
    }
}
