//! All-reduce in place, by recursive doubling or by a reduce-scatter and an all-gather.

use super::batch::{pipeline, splits};
use super::circulant::{Circle, Pattern, Window};
use super::emitter::Emitter;
use super::step::Span;
use super::team::{deliver, load};
use super::tuning::{SLOT_BYTES, segment_count};
use crate::cut::Cut;

/// In each round, pairs of nodes swap and combine everything. They agree on the result because the
/// operations are commutative. Each node beyond the largest power of two has a proxy below it,
/// which takes its data before the swaps and returns the result after them.
pub(super) fn doubling(e: &mut Emitter, len: usize) {
    let (node, swaps) = (e.node, e.nodes.count.ilog2() as usize);
    let core = 1 << swaps;
    let guest = Some(node + core).filter(|&guest| guest < e.nodes.count);
    let segments = segment_count(len, e.piece);
    let segments = segments * splits(e, segments, len / segments);
    let cut = Cut::new(0..len, segments, e.elements.size);
    let data_of = |segment| Span::output(cut.share(segment));
    let sums_of = |e: &Emitter, segment| e.sums_of(data_of(segment), e.bank + SLOT_BYTES);

    // Without guests, the rounds before and after the swaps are left out.
    let edge = usize::from(core < e.nodes.count);
    let (swapped, rounds) = (edge + swaps, swaps + 2 * edge);
    pipeline(e, segments, rounds, |e, round| {
        let (data, sums) = (data_of(e.segment), sums_of(e, e.segment));
        let slot = e.room(e.bank, data.len);
        if round == 0 {
            load(e, |e, segment| ([data_of(segment)], sums_of(e, segment)));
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
            deliver(e, |segment| [data_of(segment)]);
        }
    });
}

/// Each block is reduced on one node and then copied to the others, so all have the same bits.
///
/// An element's block decides the order of its sum. So more segments are made only by splitting
/// every block, and only in a ring, where that leaves a message in one span.
pub(super) fn circulant(e: &mut Emitter, pattern: Pattern, len: usize) {
    let (circle, nodes, size) = (Circle::new(e, pattern), e.nodes.count, e.elements.size);
    let cuts = segment_count(len, pattern.segment_bytes(e.piece, nodes, e.elements));
    let cut = Cut::new(0..len, cuts, size);
    let splits = if pattern == Pattern::Ring { splits(e, cuts, len / cuts / nodes) } else { 1 };

    let spans = |segment: usize, window| {
        let blocks = Cut::new(cut.share(segment / splits), nodes, size);
        let split = |nodes| Cut::new(blocks.shares(nodes), splits, size).share(segment % splits);
        circle.ranges(window).map(split).map(Span::output)
    };
    let sums = |e: &Emitter, segment, window: Window| {
        let before = || spans(segment, window.before()).iter().map(|span| span.len).sum();
        let start = pattern.sums_start(e, window, before);
        let [first, second] = spans(segment, window);
        let first = e.sums_of(first, start);
        [first, e.sums_of(second, start + first.len)]
    };
    let slots = |e: &Emitter, window| {
        let [first, second] = spans(e.segment, window).map(|span| span.len);
        let first = e.room(pattern.slot_start(e), first);
        [first, e.room(first.range().end, second)]
    };
    let load = |e: &mut Emitter, window| {
        for run in (0..2).filter(|&run| !circle.ranges(window)[run].is_empty()) {
            load(e, |e, segment| ([spans(segment, window)[run]], sums(e, segment, window)[run]));
        }
    };

    pipeline(e, cuts * splits, 2 * circle.rounds, |e, round| {
        let segment = e.segment;
        if (1..=circle.rounds).contains(&round) {
            let received = circle.scatter_round(round - 1).received;
            for (slot, sums) in slots(e, received).into_iter().zip(sums(e, segment, received)) {
                e.reduce(slot, sums);
            }
        }
        let Some(round) = round.checked_sub(circle.rounds) else {
            let next = circle.scatter_round(round);
            if round == 0 {
                load(e, next.sent);
            }
            let sent = sums(e, segment, next.sent);
            e.exchange((next.to, sent), (next.from, slots(e, next.received)));
            load(e, next.fresh);
            return;
        };
        if round == 0 {
            e.finish(sums(e, segment, Window::OWN)[0], spans(segment, Window::OWN)[0]);
        }
        if round < circle.rounds {
            let next = circle.gather_round(round);
            let sent = spans(segment, next.sent);
            e.exchange((next.to, sent), (next.from, spans(segment, next.received)));
        }
        deliver(e, |segment| spans(segment, circle.gathered(round)));
    });
}
