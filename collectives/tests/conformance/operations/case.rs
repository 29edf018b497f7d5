//! One call of a collective by all ranks, and the strategy that makes them up.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rankwise_collectives::{DType, ReduceOp};

/// No rank's input or output is much longer than this.
pub const MAX_BYTES: usize = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Plain,
    Uneven,
    Coalesced,
    InPlace,
}

pub const OPERATIONS: [(Kind, Form); 19] = {
    use {Form::*, Kind::*};
    [
        (Barrier, Plain),
        (Broadcast, Plain),
        (Broadcast, Coalesced),
        (AllReduce, Plain),
        (AllReduce, Coalesced),
        (Reduce, Plain),
        (AllGather, Plain),
        (AllGather, Uneven),
        (AllGather, Coalesced),
        (AllGather, InPlace),
        (Gather, Plain),
        (Gather, Uneven),
        (Scatter, Plain),
        (Scatter, Uneven),
        (ReduceScatter, Plain),
        (ReduceScatter, Uneven),
        (ReduceScatter, Coalesced),
        (AllToAll, Plain),
        (AllToAll, Uneven),
    ]
};

impl Kind {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    fn has_parts(self) -> bool {
        !matches!(self, Self::Barrier | Self::Broadcast | Self::AllReduce | Self::Reduce)
    }
}

/// How one rank makes the call.
#[derive(Clone, Copy, Debug)]
pub struct Style {
    pub asynchronous: bool,
    /// Whether an asynchronous call on a stream has that stream wait, and not the host.
    pub synchronizes: bool,
    /// Which memory holds the inputs and the outputs: 0 is ordinary, 1 and 2 are shared buffers.
    pub pools: [usize; 2],
    /// How many elements to skip before each tensor.
    pub offset: usize,
    /// Whether to pass an empty buffer where only the root's counts.
    pub omits: bool,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub kind: Kind,
    pub form: Form,
    pub dtype: DType,
    pub op: ReduceOp,
    pub root: usize,
    /// The elements in each tensor, or in each part of it. If uneven, the counts: one for each
    /// rank, or in an all-to-all a row for each sender.
    pub lengths: Vec<usize>,
    pub seed: u64,
    pub styles: Vec<Style>,
}

impl Case {
    pub fn size(&self) -> usize {
        self.styles.len()
    }

    pub fn tensors(&self) -> usize {
        if self.form == Form::Coalesced { self.lengths.len() } else { 1 }
    }

    /// The elements in each part of what `sender` has, or gives to an all-to-all.
    pub fn counts(&self, tensor: usize, sender: usize) -> Vec<usize> {
        match (self.kind, self.form) {
            (Kind::AllToAll, Form::Uneven) => {
                self.lengths[sender * self.size()..][..self.size()].to_vec()
            }
            (_, Form::Uneven) => self.lengths.clone(),
            _ => vec![self.lengths[tensor]; self.size()],
        }
    }
}

/// Every dtype with every reduction that has a meaning for it.
pub fn reductions() -> Vec<(DType, ReduceOp)> {
    use ReduceOp::*;
    let of = |dtype: DType| {
        let own: &[ReduceOp] = match dtype {
            DType::Bool => &[Min, Max, And, Or, Xor],
            _ if dtype.is_integer() => &[Min, Max, Avg, And, Or, Xor],
            _ if dtype.is_float() => &[Min, Max, Avg, ScaledSum(0.3), ScaledSum(-2.5)],
            _ => &[Avg, ScaledSum(0.3)],
        };
        [Sum, Product].into_iter().chain(own.iter().copied()).map(move |op| (dtype, op))
    };
    DType::ALL.iter().copied().flat_map(of).collect()
}

/// Element counts of up to about `most` bytes. Pieces and thresholds are powers of two, which may
/// be shared out among the ranks or among a rank's peers, in whole cache lines.
fn length(size: usize, dtype: DType, most: usize) -> impl Strategy<Value = usize> {
    let shares = select(vec![1, size, (size - 1).max(1)]);
    let edge = (12..=21u32, shares, any::<bool>(), 0..=2usize).prop_map(
        move |(power, shares, whole_lines, step)| {
            let bytes = (1usize << power).min(1 << most.ilog2()) / shares;
            let bytes = if whole_lines { bytes / 64 * 64 } else { bytes };
            (bytes / dtype.size() + step).saturating_sub(1)
        },
    );
    prop_oneof![
        2 => Just(0),
        3 => 1..=size,
        4 => 1..600usize,
        4 => 0..=most.min(40_000) / dtype.size(),
        6 => edge,
        1 => 0..=most / dtype.size(),
    ]
}

fn styles(size: usize) -> impl Strategy<Value = Vec<Style>> {
    let style = (any::<[bool; 3]>(), [0..3usize, 0..3usize], 0..70usize).prop_map(
        |([asynchronous, synchronizes, omits], pools, offset)| Style {
            asynchronous,
            synchronizes,
            pools,
            offset,
            omits,
        },
    );
    // Copies are saved only when all ranks pick one buffer, which chance alone would rarely do.
    let agreed = select(vec![None, Some([0, 0]), Some([1, 1]), Some([2, 1])]);
    (vec(style, size), agreed).prop_map(|(styles, agreed)| {
        styles.iter().map(|it| Style { pools: agreed.unwrap_or(it.pools), ..*it }).collect()
    })
}

/// Calls of one operation by `size` ranks, with one of `reductions` and up to about `most` bytes.
pub fn cases(
    (kind, form): (Kind, Form),
    size: usize,
    reductions: Vec<(DType, ReduceOp)>,
    most: usize,
) -> impl Strategy<Value = Case> {
    let most = if kind.has_parts() { most / size } else { most };
    select(reductions).prop_flat_map(move |(dtype, op)| {
        let lengths = match (kind, form) {
            (Kind::Barrier, _) => Just(vec![0]).boxed(),
            (Kind::AllToAll, Form::Uneven) => vec(length(size, dtype, most), size * size).boxed(),
            (_, Form::Uneven) => vec(length(size, dtype, most), size).boxed(),
            (_, Form::Coalesced) => prop_oneof![
                4 => vec(length(size, dtype, most / 4), 0..=4),
                // Tensors short enough to be packed, and enough of them to fill a batch.
                1 => vec(most / 48 / dtype.size()..=most / 28 / dtype.size(), 18..=24),
            ]
            .boxed(),
            _ => vec(length(size, dtype, most), 1).boxed(),
        };
        (lengths, 0..size, any::<u64>().no_shrink(), styles(size)).prop_map(
            move |(lengths, root, seed, styles)| Case {
                kind,
                form,
                dtype,
                op,
                root,
                lengths,
                seed,
                styles,
            },
        )
    })
}
