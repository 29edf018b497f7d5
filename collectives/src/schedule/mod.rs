//! The algorithms, as functions that emit [`Step`]s and do no I/O.
//!
//! Vocabulary:
//! - A *part* is one rank's share of an all-gather, reduce-scatter, gather, scatter or all-to-all.
//! - A *node* is what an algorithm sees as one participant: a host when it runs hierarchically,
//!   otherwise a rank. Its ranks are a *team*.
//! - A *segment* is the stretch of data that one run of an algorithm handles. On each node it has
//!   a *leader*, which exchanges it with other nodes. The team's ranks lead segments in turn.
//! - A *batch* is consecutive segments that run side by side, under different leaders. Two or more batches
//!   are under way at a time, each in its *bank* of scratch memory.
//! - A *block* is one node's share of a segment, and a *piece* is what one message carries.
//! - *Sums* are partial results of a reduction. Those of narrow floats are kept and sent as `f32`,
//!   and so lie in scratch memory even where others lie in the output.
//!
//! No schedule deadlocks, even unbuffered, because its transfers fall into groups on whose order
//! all ranks agree. A rank emits its groups in that order. In each, either its sends or its receives
//! come first, are too few to fill the window, and wait for nothing else in the group. So the
//! earliest unfinished group can always end.
//!
//! # Families
//!
//! For `n` nodes and a tensor of `L` bytes, with [`cost`] choosing among them:
//!
//! | Family | All-reduce | Rounds | Bytes sent by each | Broadcast, reduce |
//! |---|---|---|---|---|
//! | `tree` | Recursive doubling | log₂ n | L log₂ n | Binomial tree |
//! | `halving` | Reduce-scatter, then all-gather (Bruck) | 2⌈log₂ n⌉ | 2L(n-1)/n | Pipelined binary tree |
//! | `ring` | The same along a ring | 2(n-1) | 2L(n-1)/n | Pipelined chain |
//! | `pairwise` | The same, directly between all ranks | 2 | 2L(n-1)/n | Direct |
//!
//! Every family takes any number of ranks and uneven parts. An all-reduce gives the same bits on
//! all ranks: either one rank computes an element and the others copy it, or two ranks combine the
//! same two values, by an operation that is commutative bit for bit.
//!
//! A host's sum of half-precision values can't travel in 16 bits, since in `bf16` 256 + 1 would
//! lose the 1. So a long `ring` or `halving` sends 1.5 times the least bytes for them, and 2.5
//! times for 8-bit floats. `pairwise` sends no sums. Minima and maxima are exact, and are never
//! widened.

mod algorithm;
mod all_gather;
mod all_reduce;
mod batch;
mod circulant;
pub(crate) mod codec;
mod compressed;
pub(crate) mod cost;
mod elements;
mod emitter;
mod memory;
mod pairwise;
mod reduce_scatter;
mod rooted;
mod step;
mod team;
#[cfg(test)]
mod tests;
mod topology;
mod tree;
pub(crate) mod tuning;

pub use algorithm::{Algorithm, UnknownAlgorithm};
pub(crate) use cost::choose;
pub(crate) use elements::Elements;
pub(crate) use memory::{Arithmetic, Memory};
#[cfg(any(test, feature = "simulator"))]
pub(crate) use step::Space;
pub(crate) use step::{Span, Step};
pub(crate) use topology::Topology;
pub(crate) use tuning::{Depth, MAX_RANKS};

use circulant::Pattern;
use emitter::Emitter;
use topology::Nodes;
use tree::Tree;

use crate::collective::Collective;
use crate::kind::Kind;

/// The depth at which a collective runs.
#[inline]
pub(crate) fn depth(collective: &Collective, topology: &Topology) -> Depth {
    if collective.compression.is_some() { topology.depth.compressed() } else { topology.depth }
}

/// Gives `sink` the steps of `rank`, in order. It allocates nothing.
///
/// The group has at most [`MAX_RANKS`] ranks, roots are in range, and lengths are multiples of
/// an element's size.
#[inline]
pub(crate) fn emit(
    collective: &Collective,
    algorithm: Algorithm,
    topology: &Topology,
    rank: usize,
    elements: Elements,
    sink: &mut dyn FnMut(Step),
) {
    emit_in_pieces(collective, algorithm, topology, rank, elements, tuning::PIECE_BYTES, sink);
}

/// [`emit`] with another piece size, so that short tensors can exercise the pipelines. It is a
/// multiple of 8, from 8 to [`tuning::MAX_PIECE_BYTES`].
pub(crate) fn emit_in_pieces(
    collective: &Collective,
    algorithm: Algorithm,
    topology: &Topology,
    rank: usize,
    elements: Elements,
    piece: usize,
    sink: &mut dyn FnMut(Step),
) {
    debug_assert!(topology.size() <= MAX_RANKS && tuning::is_valid_piece(piece));
    let codec =
        collective.compression.filter(|_| topology.host_count() > 1).map(codec::of_compression);
    let pairwise = codec.is_none() && (algorithm == Algorithm::Pairwise || topology.size() == 1);
    let nodes = Nodes::new(topology, !pairwise, collective.root());
    // A fold accumulates in registers, so it needs no wide sums.
    let elements = Elements { codec: elements.codec.filter(|_| !pairwise), ..elements };
    let e = &mut Emitter::new(nodes, rank, elements, piece, sink);
    e.depth = depth(collective, topology);
    let pattern = if algorithm == Algorithm::Ring { Pattern::Ring } else { Pattern::Halving };

    let Collective { kind, root, parts, received, .. } = *collective;
    let len = parts.range(0).len();
    if let Some(codec) = codec {
        e.has_residual = collective.has_residual;
        return match kind {
            Kind::AllReduce => compressed::all_reduce(e, codec, len),
            _ => compressed::reduce_scatter(e, codec, parts),
        };
    }
    match kind {
        Kind::AllReduce | Kind::Reduce if pairwise => pairwise::reduce(e, len, collective.root()),
        Kind::AllReduce if algorithm == Algorithm::Tree => all_reduce::doubling(e, len),
        Kind::AllReduce => all_reduce::circulant(e, pattern, len),
        Kind::Reduce => rooted::reduce(e, Tree::of(algorithm), len, root),
        Kind::Broadcast => rooted::broadcast(e, Tree::of(algorithm), len, root),
        Kind::AllGather if pairwise => pairwise::all_gather(e, parts),
        Kind::AllGather => all_gather::emit(e, pattern, parts),
        Kind::ReduceScatter if pairwise => pairwise::reduce_scatter(e, parts),
        Kind::ReduceScatter => reduce_scatter::emit(e, pattern, parts),
        Kind::Gather => pairwise::gather(e, parts, root),
        Kind::Scatter => pairwise::scatter(e, parts, root),
        Kind::AllToAll => pairwise::all_to_all(e, parts, received),
        _ => unreachable!("{kind:?} has no schedule"),
    }
}
