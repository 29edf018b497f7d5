//! Broadcast and reduce: pieces that flow down or up a tree of nodes.

use super::emitter::Emitter;
use super::step::Span;
use super::tree::Tree;
use super::tuning::{SLOT_BYTES, bank, tree_piece_bytes};
use crate::cut::Cut;

/// A node's place in a tree whose vertex 0 is the root's node, and the pieces that pass through it.
struct Flow {
    tree: Tree,
    nodes: usize,
    root_node: usize,
    vertex: usize,
    pieces: usize,
    cut: Cut,
}

impl Flow {
    fn new(e: &Emitter, tree: Tree, len: usize, root: usize) -> Self {
        let (nodes, root_node) = (e.nodes.count, e.nodes.node_of(root));
        let pieces = len.div_ceil(tree_piece_bytes(e.piece, len, tree.lag(nodes))).max(1);
        let cut = Cut::new(0..len, pieces, e.elements.size);
        Self { tree, nodes, root_node, vertex: (e.node + nodes - root_node) % nodes, pieces, cut }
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
    let expect = |e: &mut Emitter, index| {
        if let Some(parent) = flow.parent().filter(|_| index < flow.pieces) {
            e.receive(parent, flow.piece(index));
        }
    };
    expect(e, 0);
    for index in 0..flow.pieces {
        // One receive ahead, so that the parent can go on while this piece is passed along.
        expect(e, index + 1);
        flow.children().rev().for_each(|child| e.send(child, flow.piece(index)));
        e.deliver(flow.piece(index));
    }
}

pub(super) fn reduce(e: &mut Emitter, tree: Tree, len: usize, root: usize) {
    let flow = Flow::new(e, tree, len, root);
    // Arrivals take turns in two slots, so that one is on its way while another is reduced.
    let slot = |e: &Emitter, arrival: usize, index| e.room(bank(arrival), flow.piece(index).len);
    let children = flow.children().count();
    let mut arrivals = (0..flow.pieces)
        .flat_map(|index| flow.children().map(move |child| (index, child)))
        .enumerate();
    let mut expect_next = |e: &mut Emitter| {
        if let Some((arrival, (index, child))) = arrivals.next() {
            e.receive(child, slot(e, arrival, index));
        }
    };

    expect_next(e);
    for index in 0..flow.pieces {
        let (data, start) = (flow.piece(index), bank(index) + SLOT_BYTES);
        let sum = if e.rank == root { e.sums_of(data, start) } else { e.room(start, data.len) };
        e.load(data, sum);
        for arrival in index * children..(index + 1) * children {
            expect_next(e);
            e.reduce(slot(e, arrival, index), sum);
        }
        match flow.parent() {
            Some(parent) => e.send(parent, sum),
            None => e.finish(sum, data),
        }
    }
}
