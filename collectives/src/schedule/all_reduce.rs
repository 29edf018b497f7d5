//! All-reduce in place, by recursive doubling or by a reduce-scatter and an all-gather.

use super::circulant::{Circle, Pattern, Window};
use super::emitter::{Emitter, pipeline};
use super::step::Span;
use super::tuning::{SLOT_BYTES, bank, segment_count};
use crate::cut::Cut;

/// In each round, pairs of nodes swap and combine everything. They agree on the result because the
/// operations are commutative. Each node beyond the largest power of two has a proxy below it,
/// which takes its data before the swaps and returns the result after them.
pub(super) fn doubling(e: &mut Emitter, len: usize) {
    let (node, swaps) = (e.node, e.nodes.count.ilog2() as usize);
    let core = 1 << swaps;
    let guest = Some(node + core).filter(|&guest| guest < e.nodes.count);
    let segments = segment_count(len, e.piece);
    let cut = Cut::new(0..len, segments, e.elements.size);

    // Without guests, the rounds before and after the swaps are left out.
    let edge = usize::from(core < e.nodes.count);
    let (swapped, rounds) = (edge + swaps, swaps + 2 * edge);
    pipeline(segments, rounds, |segment, round| {
        let data = Span::output(cut.share(segment));
        let slot = e.room(bank(segment), data.len);
        let sums = e.sums_of(data, bank(segment) + SLOT_BYTES);
        if round == 0 {
            e.load(data, sums);
        }
        if node >= core {
            if round == 0 {
                e.send(node - core, sums);
            } else if round == swapped {
                e.receive(node - core, data);
            }
        } else {
            let guest_arrived = round == edge && guest.is_some();
            if guest_arrived || (edge + 1..=swapped).contains(&round) {
                e.reduce(slot, sums);
            }
            if round == swapped {
                e.finish(sums, data);
            }
            match guest {
                _ if (edge..swapped).contains(&round) => {
                    let partner = node ^ (1 << (round - edge));
                    e.send(partner, sums);
                    e.receive(partner, slot);
                }
                Some(guest) if round == 0 => e.receive(guest, slot),
                Some(guest) if round == swapped => e.send(guest, data),
                _ => {}
            }
        }
        if round == rounds {
            e.deliver(data);
        }
    });
}

/// Each block is reduced on one node and then copied to the others, so all have the same bits.
pub(super) fn circulant(e: &mut Emitter, pattern: Pattern, len: usize) {
    let circle = Circle::new(e, pattern);
    let segments = segment_count(len, pattern.segment_bytes(e.piece, e.nodes.count, e.elements));
    let cut = Cut::new(0..len, segments, e.elements.size);

    pipeline(segments, 2 * circle.rounds, |segment, round| {
        let blocks = Cut::new(cut.share(segment), e.nodes.count, e.elements.size);
        let spans = |window| circle.ranges(window).map(|nodes| Span::output(blocks.shares(nodes)));
        let sums = |e: &Emitter, window: Window| {
            let before = || spans(window.before()).iter().map(|span| span.len).sum();
            let start = pattern.sums_start(e, segment, window, before);
            let [first, second] = spans(window);
            let first = e.sums_of(first, start);
            [first, e.sums_of(second, start + first.len)]
        };
        let slots = |e: &Emitter, window| {
            let [first, second] = spans(window).map(|span| span.len);
            let first = e.room(pattern.slot_start(segment), first);
            [first, e.room(first.range().end, second)]
        };
        let load = |e: &mut Emitter, window| {
            for (span, sums) in spans(window).into_iter().zip(sums(e, window)) {
                e.load(span, sums);
            }
        };

        if (1..=circle.rounds).contains(&round) {
            let received = circle.scatter_round(round - 1).received;
            for (slot, sums) in slots(e, received).into_iter().zip(sums(e, received)) {
                e.reduce(slot, sums);
            }
        }
        let Some(round) = round.checked_sub(circle.rounds) else {
            let next = circle.scatter_round(round);
            if round == 0 {
                load(e, next.sent);
            }
            e.exchange((next.to, sums(e, next.sent)), (next.from, slots(e, next.received)));
            load(e, next.fresh);
            return;
        };
        if round == 0 {
            e.finish(sums(e, Window::OWN)[0], spans(Window::OWN)[0]);
        }
        if round < circle.rounds {
            let next = circle.gather_round(round);
            e.exchange((next.to, spans(next.sent)), (next.from, spans(next.received)));
        }
        spans(circle.gathered(round)).into_iter().for_each(|span| e.deliver(span));
    });
}
