//! All-reduce in place, by recursive doubling or by a reduce-scatter and an all-gather.

use super::Span;
use super::circulant::{Circle, Pattern, Window};
use super::cut::Cut;
use super::emitter::{Emitter, pipeline};
use super::tuning::{lane, segment_count};

/// In each round, pairs of nodes swap and combine everything. They agree on the result because the
/// operations are commutative. Each node beyond the largest power of two has a proxy below it,
/// which takes its data before the swaps and returns the result after them.
pub(super) fn doubling(e: &mut Emitter, len: usize) {
    let (node, swaps) = (e.node, e.nodes.count.ilog2() as usize);
    let core = 1 << swaps;
    let guest = Some(node + core).filter(|&guest| guest < e.nodes.count);
    let segments = segment_count(len, e.piece);
    let cut = Cut::new(0..len, segments, e.element_size);

    // Without guests, the rounds before and after the swaps are left out.
    let edge = usize::from(core < e.nodes.count);
    let (swapped, rounds) = (edge + swaps, swaps + 2 * edge);
    pipeline(segments, rounds, |segment, round| {
        let data = Span::output(cut.share(segment));
        let slot = Span::scratch(lane(segment), data.len);
        if round == 0 {
            e.load(data);
        }
        if node >= core {
            if round == 0 {
                e.send(node - core, data);
            } else if round == swapped {
                e.receive(node - core, data);
            }
        } else {
            let guest_arrived = round == edge && guest.is_some();
            if guest_arrived || (edge + 1..=swapped).contains(&round) {
                e.reduce(slot, data);
            }
            if round == swapped {
                e.finish(data);
            }
            match guest {
                _ if (edge..swapped).contains(&round) => {
                    let partner = node ^ (1 << (round - edge));
                    e.send(partner, data);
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
    let segments = segment_count(len, pattern.segment_bytes(e.piece, e.nodes.count));
    let cut = Cut::new(0..len, segments, e.element_size);

    pipeline(segments, 2 * circle.rounds, |segment, round| {
        let blocks = Cut::new(cut.share(segment), e.nodes.count, e.element_size);
        let spans = |window| circle.ranges(window).map(|nodes| Span::output(blocks.shares(nodes)));
        let slots = |window| {
            let [first, second] = spans(window).map(|span| span.len);
            [Span::scratch(lane(segment), first), Span::scratch(lane(segment) + first, second)]
        };

        if (1..=circle.rounds).contains(&round) {
            let received = circle.scatter_round(round - 1).received;
            for (slot, span) in slots(received).into_iter().zip(spans(received)) {
                e.reduce(slot, span);
            }
        }
        let Some(round) = round.checked_sub(circle.rounds) else {
            let next = circle.scatter_round(round);
            if round == 0 {
                spans(next.sent).into_iter().for_each(|span| e.load(span));
            }
            e.exchange((next.to, spans(next.sent)), (next.from, slots(next.received)));
            spans(next.fresh).into_iter().for_each(|span| e.load(span));
            return;
        };
        if round == 0 {
            e.finish(spans(Window::OWN)[0]);
        }
        if round < circle.rounds {
            let next = circle.gather_round(round);
            e.exchange((next.to, spans(next.sent)), (next.from, spans(next.received)));
        }
        spans(circle.gathered(round)).into_iter().for_each(|span| e.deliver(span));
    });
}
