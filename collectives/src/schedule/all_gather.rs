//! All-gather along a ring, or by doubling what each node holds.

use super::batch::{pipeline, splits};
use super::circulant::{Circle, Pattern, Slices, Window};
use super::emitter::Emitter;
use super::step::{Span, Step};
use super::team::deliver;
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
    let (largest, widest) = (parts.largest(e.nodes.ranks), e.nodes.widest());
    let cuts = tuning::segment_count(largest, e.piece);
    let splits = splits(e, cuts, largest / cuts * widest).min(widest);
    let slices = Slices::new(e, circle, parts, cuts, splits);
    let spans = |segment, window| slices.runs(segment, window).map(Span::output);

    pipeline(e, cuts * splits, circle.rounds, |e, round| {
        if round == 0 {
            collect(e, &slices);
        }
        if round < circle.rounds {
            let next = circle.gather_round(round);
            let sent = spans(e.segment, next.sent);
            e.exchange((next.to, sent), (next.from, spans(e.segment, next.received)));
        }
        deliver(e, |segment| spans(segment, circle.gathered(round)));
    });
}

/// Bruck's form: blocks lie in scratch from the node's own on, so every window is one message.
fn packed<'a>(e: &mut Emitter<'a>, circle: Circle, parts: Parts<'a>) {
    let slices = Slices::new(e, circle, parts, 1, 1);
    let span =
        |window: Window| Span::scratch(slices.bytes(0, window.before()), slices.bytes(0, window));

    let mut start = 0;
    for rank in slices.ranks(Window::OWN) {
        let from = Span::output(parts.range(rank));
        let into = Span::scratch(start, from.len);
        match (e.leads(), rank == e.rank) {
            (true, true) => e.step(Step::Copy { from, into }),
            (true, false) => e.step(Step::Receive { from: rank, into }),
            (false, true) => e.step(Step::Send { to: e.team.rank(0), from }),
            (false, false) => {}
        }
        start += from.len;
    }
    if e.leads() {
        for next in (0..circle.rounds).map(|round| circle.gather_round(round)) {
            e.send(next.to, span(next.sent));
            e.receive(next.from, span(next.received));
        }
    }
    let all = Span::scratch(0, parts.total(e.nodes.ranks));
    deliver(e, |_| [all]);

    let mut start = 0;
    for into in slices.runs(0, Window { offset: 0, count: e.nodes.count }).map(Span::output) {
        e.step(Step::Copy { from: Span::scratch(start, into.len), into });
        start += into.len;
    }
}

/// Moves the team's own slices to their leaders.
fn collect(e: &mut Emitter, slices: &Slices) {
    let (me, led) = (e.rank, e.segment);
    for (to, segment) in e.other_leaders() {
        e.step(Step::Send { to, from: Span::output(slices.of_rank(segment, me)) });
    }
    if e.leads() {
        for from in slices.ranks(Window::OWN).filter(|&rank| rank != me) {
            e.step(Step::Receive { from, into: Span::output(slices.of_rank(led, from)) });
        }
    }
}
