//! What every algorithm is written with: steps, the phases within a host, and the pipeline.
//!
//! An algorithm is written for nodes, and all ranks of a node run it alike. It calls
//! [`load`](Emitter::load) just before it first needs the node's contribution to a span, and
//! [`deliver`](Emitter::deliver) as soon as a span is final. Those two involve the whole node; the
//! steps between them are emitted for the leader only. That makes any algorithm hierarchical, with
//! the work inside a host hidden behind transfers between hosts that are already pending.

use super::elements::Elements;
use super::step::{Span, Step};
use super::topology::{Nodes, Team};
use super::tree::Tree;
use super::tuning::SPARE_SLOT;

pub(super) struct Emitter<'a> {
    sink: &'a mut dyn FnMut(Step),
    pub(super) nodes: Nodes<'a>,
    pub(super) team: Team<'a>,
    pub(super) rank: usize,
    pub(super) node: usize,
    pub(super) elements: Elements,
    /// How many times longer a sum is than an element.
    pub(super) growth: usize,
    /// The bytes of elements whose sums fill a message.
    pub(super) piece: usize,
}

impl<'a> Emitter<'a> {
    pub(super) fn new(
        nodes: Nodes<'a>,
        rank: usize,
        elements: Elements,
        piece: usize,
        sink: &'a mut dyn FnMut(Step),
    ) -> Self {
        let (team, node) = (nodes.team_of(rank), nodes.node_of(rank));
        let growth = elements.growth();
        let piece = (piece / growth).next_multiple_of(elements.size);
        Self { sink, nodes, team, rank, node, elements, growth, piece }
    }

    /// Emits a step even if it has no bytes.
    pub(super) fn always(&mut self, step: Step) {
        (self.sink)(step);
    }

    /// Emits a step unless it has no bytes.
    pub(super) fn step(&mut self, step: Step) {
        if step.writes().or(step.reads()).is_some_and(|span| span.len > 0) {
            self.always(step);
        }
    }

    pub(super) fn leads(&self) -> bool {
        self.team.me == 0
    }

    /// The leader sends to another node.
    pub(super) fn send(&mut self, node: usize, from: Span) {
        if self.leads() {
            self.step(Step::Send { to: self.nodes.leader(node), from });
        }
    }

    /// The leader receives from another node.
    pub(super) fn receive(&mut self, node: usize, into: Span) {
        if self.leads() {
            self.step(Step::Receive { from: self.nodes.leader(node), into });
        }
    }

    /// The leader sends to one node and receives from another by turns. Were the sends first, they
    /// could fill the window of every rank.
    pub(super) fn exchange(
        &mut self,
        (to, sends): (usize, impl IntoIterator<Item = Span>),
        (from, receives): (usize, impl IntoIterator<Item = Span>),
    ) {
        if !self.leads() {
            return;
        }
        let mut receives = receives.into_iter();
        for span in sends {
            self.send(to, span);
            if let Some(span) = receives.next() {
                self.receive(from, span);
            }
        }
        receives.for_each(|span| self.receive(from, span));
    }

    /// The leader combines what it received with what it has.
    pub(super) fn reduce(&mut self, from: Span, into: Span) {
        if self.leads() {
            self.step(Step::Reduce { from, into });
        }
    }

    /// Room in scratch memory, from `start` on, for the sums of `len` bytes of elements.
    pub(super) fn room(&self, start: usize, len: usize) -> Span {
        Span::scratch(start, len * self.growth)
    }

    /// Where the sums of `data` lie, if it may be overwritten: in it, or else from `start` on.
    pub(super) fn sums_of(&self, data: Span, start: usize) -> Span {
        if self.growth == 1 { data } else { self.room(start, data.len) }
    }

    /// The leader completes a reduction. Its result is in `into`, which is `sums` itself unless
    /// the elements have a codec.
    pub(super) fn finish(&mut self, sums: Span, into: Span) {
        if self.leads() {
            self.step(Step::Finish(sums));
            if let Some(codec) = self.elements.codec {
                self.step(Step::Encode { codec, from: sums, into });
            }
        }
    }

    /// Starts `sums` with this rank's contribution, unless that is there already.
    pub(super) fn begin(&mut self, from: Span, sums: Span) {
        if let Some(codec) = self.elements.codec {
            self.step(Step::Decode { codec, from, into: sums });
        } else if from != sums {
            self.step(Step::Copy { from, into: sums });
        }
    }

    /// [`begin`](Self::begin), and then [`collect`](Self::collect).
    pub(super) fn load(&mut self, from: Span, sums: Span) {
        self.begin(from, sums);
        self.collect(sums);
    }

    /// Turns each rank's `sums` into the node's, on the leader. The followers' are overwritten too.
    pub(super) fn collect(&mut self, sums: Span) {
        let team = self.team;
        if team.size() == 1 {
            return;
        }
        for piece in sums.pieces(self.piece * self.growth) {
            let slot = Span::scratch(SPARE_SLOT, piece.len);
            for child in Tree::Binomial.children(team.me, team.size()) {
                self.always(Step::Receive { from: team.rank(child), into: slot });
                self.always(Step::Reduce { from: slot, into: piece });
            }
            if let Some(parent) = Tree::Binomial.parent(team.me) {
                self.always(Step::Send { to: team.rank(parent), from: piece });
            }
        }
    }

    /// Copies `span` from the leader to its followers.
    pub(super) fn deliver(&mut self, span: Span) {
        let team = self.team;
        if team.size() == 1 {
            return;
        }
        for piece in span.pieces(self.piece) {
            if let Some(parent) = Tree::Binomial.parent(team.me) {
                self.always(Step::Receive { from: team.rank(parent), into: piece });
            }
            for child in Tree::Binomial.children(team.me, team.size()).rev() {
                self.always(Step::Send { to: team.rank(child), from: piece });
            }
        }
    }
}

/// Calls `turn(segment, round)` for each segment and each round in `0..=rounds`, two segments at a
/// time. A turn uses what the segment's previous turn received, then starts new transfers; the last
/// starts none. While one segment's turn waits, the other's transfers keep the link busy.
pub(super) fn pipeline(segments: usize, rounds: usize, mut turn: impl FnMut(usize, usize)) {
    for first in (0..segments).step_by(2) {
        for round in 0..rounds {
            for segment in first..segments.min(first + 2) {
                if round == 0 && segment >= 2 {
                    turn(segment - 2, rounds);
                }
                turn(segment, round);
            }
        }
    }
    for segment in segments.saturating_sub(2)..segments {
        turn(segment, rounds);
    }
}
