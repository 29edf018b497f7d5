//! Broadcast and reduce: pieces that flow down or up a tree of nodes.

use super::batch::Batches;
use super::emitter::Emitter;
use super::step::{Span, Step};
use super::team::{deliver, load};
use super::tree::Tree;
use super::tuning::{Depth, SLOT_BYTES, most_splits, segment_count, tree_piece_bytes};
use crate::cut::Cut;

/// A node's place in a tree whose vertex 0 is the root's node, and the pieces that pass through it.
/// Each piece is a segment.
struct Flow {
    tree: Tree,
    nodes: usize,
    root_node: usize,
    vertex: usize,
    batches: Batches,
    cut: Cut,
}

impl Flow {
    fn new(e: &mut Emitter, tree: Tree, len: usize, root: usize) -> Self {
        // Even a short tensor may have several pieces, which aren't worth a detour from the root.
        if segment_count(len, e.piece) == 1 {
            e.keep_one_leader();
        }
        let (nodes, root_node) = (e.nodes.count, e.nodes.node_of(root));
        let count = len.div_ceil(tree_piece_bytes(e.piece, len, tree.lag(nodes))).max(1);
        // A batch shares the link, so the tree fills as fast as if it were one piece.
        let pieces = count * most_splits(e.piece, len / count).min(e.nodes.longest_batch());
        let (batches, cut) =
            (Batches::new(pieces, count), Cut::new(0..len, pieces, e.elements.size));
        Self { tree, nodes, root_node, vertex: (e.node + nodes - root_node) % nodes, batches, cut }
    }

    fn piece(&self, index: usize) -> Span {
        Span::output(self.cut.share(index))
    }

    fn parent(&self) -> Option<usize> {
        self.tree.parent(self.vertex).map(|vertex| self.node_at(vertex))
    }

    fn children(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.tree.children(self.vertex, self.nodes).map(|vertex| self.node_at(vertex))
    }

    fn node_at(&self, vertex: usize) -> usize {
        (vertex + self.root_node) % self.nodes
    }
}

pub(super) fn broadcast(e: &mut Emitter, tree: Tree, len: usize, root: usize) {
    let flow = Flow::new(e, tree, len, root);
    let expect = |e: &mut Emitter, batch| {
        let led = e.team.led_in(flow.batches.segments(batch));
        if let (Some(index), Some(parent)) = (led, flow.parent()) {
            e.step(Step::Receive { from: e.nodes.leader(parent, index), into: flow.piece(index) });
        }
    };
    expect(e, 0);
    for batch in 0..flow.batches.count {
        // One receive ahead, so that the parent can go on while this piece is passed along.
        expect(e, batch + 1);
        e.enter(batch, flow.batches.segments(batch));
        let piece = flow.piece(e.segment);
        if e.rank == root {
            for (to, index) in e.other_leaders() {
                e.step(Step::Send { to, from: flow.piece(index) });
            }
        } else if e.leads() && flow.parent().is_none() {
            e.step(Step::Receive { from: root, into: piece });
        }
        flow.children().rev().for_each(|child| e.send(child, piece));
        deliver(e, |index| [flow.piece(index)]);
    }
}

pub(super) fn reduce(e: &mut Emitter, tree: Tree, len: usize, root: usize) {
    let (flow, team) = (Flow::new(e, tree, len, root), e.team);
    let bank = |number| Depth::LEAST.bank(number);
    // Arrivals take turns in two slots, so that one is on its way while another is reduced.
    let slot = |e: &Emitter, arrival: usize, index| e.room(bank(arrival), flow.piece(index).len);
    // Sums take turns in four: one is loaded, one is reduced, and two may still be on their way.
    let start = |batch: usize| bank(batch) + (1 + batch / 2 % 2) * SLOT_BYTES;
    let sum_of = |e: &Emitter, batch, index| {
        let data = flow.piece(index);
        if e.rank == root { e.sums_of(data, start(batch)) } else { e.room(start(batch), data.len) }
    };
    let load = |e: &mut Emitter, batch| {
        if batch < flow.batches.count {
            e.enter(batch, flow.batches.segments(batch));
            load(e, |e, index| ([flow.piece(index)], sum_of(e, batch, index)));
        }
    };
    let mut arrivals = (0..flow.batches.count)
        .filter_map(|batch| team.led_in(flow.batches.segments(batch)))
        .flat_map(|index| flow.children().map(move |child| (index, child)))
        .enumerate();
    let mut expect_next = |e: &mut Emitter| {
        let (arrival, (index, child)) = arrivals.next()?;
        let into = slot(e, arrival, index);
        e.step(Step::Receive { from: e.nodes.leader(child, index), into });
        Some(into)
    };

    let mut expected = expect_next(e);
    // Loading needs the whole team, so the next batch's leaders get theirs before these wait.
    let ahead = usize::from(team.size() > 1);
    (0..ahead).for_each(|batch| load(e, batch));
    for batch in 0..flow.batches.count {
        load(e, batch + ahead);
        e.enter(batch, flow.batches.segments(batch));
        if e.leads() {
            let (data, sum) = (flow.piece(e.segment), sum_of(e, batch, e.segment));
            for _ in flow.children() {
                if let Some(slot) = std::mem::replace(&mut expected, expect_next(e)) {
                    e.reduce(slot, sum);
                }
            }
            match flow.parent() {
                Some(parent) => e.send(parent, sum),
                None if e.rank == root => e.finish(sum, data),
                None => {
                    let rounded = Span::scratch(start(batch) + SLOT_BYTES / 2, data.len);
                    let from = if e.growth == 1 { sum } else { rounded };
                    e.finish(sum, from);
                    e.step(Step::Send { to: root, from });
                }
            }
        }
        if e.rank == root {
            for (from, index) in e.other_leaders() {
                e.step(Step::Receive { from, into: flow.piece(index) });
            }
        }
    }
}
