//! What every algorithm is written with.
//!
//! An algorithm is written for nodes and for one segment, and all ranks of a node run it alike. It
//! calls [`load`](super::team::load) just before it first needs the node's contribution to a span,
//! and [`deliver`](super::team::deliver) as soon as a span is final. Those two involve the whole
//! team and the whole batch; the steps between them are emitted for the segment that the rank leads,
//! if any. That makes any algorithm hierarchical, with the work inside a host hidden behind
//! transfers between hosts that are already pending.

use std::ops::Range;

use super::elements::Elements;
use super::step::{Space, Span, Step};
use super::topology::{Nodes, Team};
use super::tuning::Depth;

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
    pub(super) depth: Depth,
    pub(super) has_residual: bool,
    /// The segments of the current batch.
    pub(super) batch: Range<usize>,
    /// Where its bank starts.
    pub(super) bank: usize,
    /// The one that this rank leads, or else the first.
    pub(super) segment: usize,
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
        Self {
            sink,
            nodes,
            team,
            rank,
            node,
            elements,
            growth,
            piece,
            depth: Depth::LEAST,
            has_residual: false,
            batch: 0..1,
            bank: 0,
            segment: 0,
        }
    }

    /// Has the first member of each team lead all segments.
    pub(super) fn keep_one_leader(&mut self) {
        self.nodes.leaders = 1;
        self.team = self.nodes.team_of(self.rank);
    }

    /// Goes on to the batch with this number.
    pub(super) fn enter(&mut self, number: usize, batch: Range<usize>) {
        self.segment = self.team.led_in(batch.clone()).unwrap_or(batch.start);
        (self.batch, self.bank) = (batch, self.depth.bank(number));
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
        self.team.leader(self.segment) == self.team.me
    }

    /// The other ranks of this node that lead in the batch, each with its segment.
    pub(super) fn other_leaders(&self) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        let team = self.team;
        let others = self.batch.clone().filter(move |&segment| team.leader(segment) != team.me);
        others.map(move |segment| (team.rank(team.leader(segment)), segment))
    }

    /// The leader sends to another node.
    pub(super) fn send(&mut self, node: usize, from: Span) {
        if self.leads() {
            self.step(Step::Send { to: self.nodes.leader(node, self.segment), from });
        }
    }

    /// The leader receives from another node.
    pub(super) fn receive(&mut self, node: usize, into: Span) {
        if self.leads() {
            self.step(Step::Receive { from: self.nodes.leader(node, self.segment), into });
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
        if let Some(from) = self.residual_of(from) {
            self.step(Step::TakeResidual { from, into: sums });
        }
    }

    /// The residual of elements that this rank gives, if the call has one.
    pub(super) fn residual_of(&self, given: Span) -> Option<Span> {
        let (start, len) = (given.start * self.growth, given.len * self.growth);
        self.has_residual.then_some(Span { space: Space::Residual, start, len })
    }
}
