//! The choice of a family, from estimates of its time.
//!
//! The estimates use fixed constants and nothing that is measured or particular to a rank: all
//! ranks must choose alike, and the same again in the next run, since the choice decides the bits.
//! Phases within a host are left out, as they cost every hierarchical family about the same.

use super::algorithm::Algorithm;
use super::circulant::Pattern;
use super::elements::Elements;
use super::topology::{Nodes, Topology};
use super::tree::Tree;
use super::tuning::{PIECE_BYTES, fold_piece_bytes, folds_whole, segment_count, tree_piece_bytes};
use crate::collective::{Collective, Parts};
use crate::kind::Kind;

/// The cost of moving data, in seconds.
#[derive(Clone, Copy)]
pub(crate) struct LinkCost {
    /// From the end of sending a message to its arrival.
    pub(crate) latency: f64,
    /// For which each message occupies its sender and receiver, whatever its length.
    pub(crate) per_message: f64,
    pub(crate) per_byte: f64,
}

/// TCP at 10 Gbit/s.
pub(crate) const NETWORK: LinkCost =
    LinkCost { latency: 20e-6, per_message: 5e-6, per_byte: 1.0 / 1.25e9 };
pub(crate) const SHARED_MEMORY: LinkCost =
    LinkCost { latency: 0.5e-6, per_message: 0.3e-6, per_byte: 1.0 / 8e9 };
/// Seconds to copy or reduce one byte.
pub(crate) const MEMORY_PER_BYTE: f64 = 1.0 / 20e9;

/// How much slower bytes move when partners keep changing, so that senders sometimes collide.
const CONTENTION: f64 = 1.15;

/// Pairwise exchange connects every pair, so it is chosen for small groups only.
const MAX_PAIRWISE_RANKS: usize = 8;
/// It sends no sums, which is worth more connections where those would be wide.
const MAX_WIDE_PAIRWISE_RANKS: usize = 64;

/// The family with the least estimated time.
pub(crate) fn choose(
    collective: &Collective,
    topology: &Topology,
    elements: Elements,
) -> Algorithm {
    use Algorithm::{Halving, Pairwise, Ring};

    let nodes = Nodes::new(topology, true, None);
    let link = if topology.host_count() > 1 { NETWORK } else { SHARED_MEMORY };
    let model = Model { link, nodes, growth: elements.growth() };
    let (parts, len) = (collective.parts, collective.parts.range(0).len());
    match collective.kind {
        // Two nodes move the same bytes in every family, and doubling has half the rounds.
        Kind::AllReduce if nodes.count == 2 && model.growth == 1 => Algorithm::Tree,
        Kind::AllReduce => cheapest([
            (Algorithm::Tree, model.doubling(len)),
            (Ring, model.all_reduce(Pattern::Ring, len)),
            (Halving, model.all_reduce(Pattern::Halving, len)),
            (Pairwise, model.fold(len)),
        ]),
        Kind::Broadcast | Kind::Reduce => {
            let along = |family| (family, model.tree(Tree::of(family), len));
            cheapest([
                along(Algorithm::Tree),
                along(Ring),
                along(Halving),
                (Pairwise, model.fold(len)),
            ])
        }
        Kind::AllGather | Kind::ReduceScatter => cheapest([
            (Pairwise, model.pairwise(parts)),
            (Ring, model.parts(Pattern::Ring, parts)),
            (Halving, model.parts(Pattern::Halving, parts)),
        ]),
        _ => Pairwise,
    }
}

/// The earlier of equals wins.
fn cheapest<const N: usize>(times: [(Algorithm, f64); N]) -> Algorithm {
    times.into_iter().fold(times[0], |best, next| if next.1 < best.1 { next } else { best }).0
}

struct Model<'a> {
    link: LinkCost,
    nodes: Nodes<'a>,
    /// How many times longer a sum is than an element.
    growth: usize,
}

impl Model<'_> {
    fn doubling(&self, len: usize) -> f64 {
        let (nodes, len) = (self.nodes.count, len * self.growth);
        let rounds = nodes.ilog2() as usize + if nodes.is_power_of_two() { 0 } else { 2 };
        let per_byte = self.link.per_byte * self.contention() + MEMORY_PER_BYTE;
        self.rounds(rounds, segment_count(len, PIECE_BYTES)) + rounds as f64 * len as f64 * per_byte
    }

    fn all_reduce(&self, pattern: Pattern, len: usize) -> f64 {
        let nodes = self.nodes.count;
        let segments = segment_count(
            len * self.growth,
            pattern.segment_bytes(PIECE_BYTES, nodes, Elements::BYTES),
        );
        let moved = len as f64 * (1.0 - 1.0 / nodes as f64);
        let sums = moved * self.growth as f64;
        self.circulant(pattern, segments, sums)
            + self.circulant(pattern, segments, moved)
            + sums * MEMORY_PER_BYTE
    }

    fn parts(&self, pattern: Pattern, parts: Parts) -> f64 {
        let (ranks, nodes) = (self.nodes.ranks, self.nodes.count);
        let total = parts.total(ranks) * self.growth;
        let block = (parts.largest(ranks) * self.growth * self.nodes.widest()).min(total);
        // A ring carries every block over each link once. Halving may send one in every round.
        let moved = total as f64 * (1.0 - 1.0 / nodes as f64);
        let moved = match pattern {
            Pattern::Ring => moved.max(block as f64),
            Pattern::Halving => moved.max(block as f64 * pattern.rounds(nodes) as f64),
        };
        self.circulant(pattern, segment_count(block, PIECE_BYTES), moved)
    }

    fn pairwise(&self, parts: Parts) -> f64 {
        let ranks = self.nodes.ranks;
        let most = if self.growth > 1 { MAX_WIDE_PAIRWISE_RANKS } else { MAX_PAIRWISE_RANKS };
        if ranks > most || self.nodes.count < ranks {
            return f64::INFINITY;
        }
        let bytes = parts.largest(ranks) as f64 * self.link.per_byte * self.contention();
        self.link.latency + (ranks - 1) as f64 * (self.link.per_message + bytes)
    }

    /// A pairwise all-reduce or reduce, which is worth its connections only in place of wide sums.
    fn fold(&self, len: usize) -> f64 {
        let ranks = self.nodes.ranks;
        if self.growth == 1 {
            f64::INFINITY
        } else if folds_whole(PIECE_BYTES, len, ranks) {
            self.pairwise(Parts::Even(len))
        } else {
            let segments = segment_count(len, fold_piece_bytes(PIECE_BYTES, ranks, 1) * ranks);
            let further_messages = (segments - 1) * (ranks - 1);
            2.0 * (self.pairwise(Parts::Even(len.div_ceil(ranks)))
                + further_messages as f64 * self.link.per_message)
        }
    }

    fn tree(&self, tree: Tree, len: usize) -> f64 {
        let (nodes, len) = (self.nodes.count, len * self.growth);
        let pieces = len.div_ceil(tree_piece_bytes(PIECE_BYTES, len, tree.lag(nodes))).max(1);
        let per_piece = self.link.per_message + len as f64 / pieces as f64 * self.link.per_byte;
        (pieces * tree.fanout(nodes) + tree.lag(nodes)) as f64 * per_piece
            + tree.depth(nodes) as f64 * self.link.latency
    }

    /// A reduce-scatter or all-gather in which a node sends `moved` bytes.
    fn circulant(&self, pattern: Pattern, segments: usize, moved: f64) -> f64 {
        let contention = if pattern == Pattern::Ring { 1.0 } else { self.contention() };
        self.rounds(pattern.rounds(self.nodes.count), segments)
            + moved * self.link.per_byte * contention
    }

    /// The time of `rounds` rounds apart from their bytes. With several segments, one's latency is
    /// hidden behind the other's transfer.
    fn rounds(&self, rounds: usize, segments: usize) -> f64 {
        rounds as f64 * (self.link.latency + segments as f64 * self.link.per_message)
    }

    fn contention(&self) -> f64 {
        if self.nodes.count > 2 { CONTENTION } else { 1.0 }
    }
}
