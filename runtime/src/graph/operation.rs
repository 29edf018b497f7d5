//! What a node can do. The serde forms of these types are the saved format: add, never rename.

use rankwise_collectives::ReduceOp;
use rankwise_devices::{DType, DTypeClass, DeviceId, ElementType};
use rankwise_jit::{Op, Reduction, Scalar};
use serde::{Deserialize, Serialize};

use super::Fact;
use crate::codec::{self, Real};

/// A negative axis counts from the last. "Like" is an operand of which only the shape is used.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Operation {
    Input(Fact),
    /// A number that is fed at each run, and reaches kernels as an argument.
    Scalar(Fact),
    Parameter(Fact),
    Constant(Fact),
    Literal(Number, Fact),
    /// This rank's number in a group.
    Rank(String, Fact),
    /// The size of a group.
    Ranks(String, Fact),
    /// Like: the size of one axis.
    Size(isize, #[serde(with = "codec::text")] DType),
    /// Like: 0, 1, 2 and so on, as `i64`, for each place along the last axis.
    Positions,
    Elementwise(#[serde(with = "codec::text")] Op),
    Cast(#[serde(with = "codec::text")] DType),
    Power(Real),
    /// Keeps the axis, with size 1.
    Reduce(#[serde(with = "codec::text")] Reduction, isize),
    /// Between a quantised type and the integers that it holds.
    Retype(#[serde(with = "codec::element_type")] ElementType),
    Matmul,
    Reshape(Vec<Extent>),
    Broadcast(Vec<Extent>),
    Permute(Vec<usize>),
    Transpose(isize, isize),
    Squeeze(isize),
    Unsqueeze(isize),
    Slice(Cut),
    Concat(isize),
    /// Table, indices.
    Lookup,
    /// Values, indices: one element of each row.
    Pick,
    Copy(#[serde(with = "codec::text")] DeviceId),
    StopGradient,
    Collective {
        kind: Collective,
        group: String,
    },
    Engine {
        #[serde(with = "codec::text")]
        device: DeviceId,
        #[serde(with = "codec::element_types")]
        outputs: Vec<ElementType>,
    },
    /// Value, like.
    ReshapeLike,
    /// Value, like.
    BroadcastLike,
    /// Value, like: undoes a broadcast, by summing.
    SumLike,
    /// Value, like: undoes a slice, with zeros around it.
    Unslice(Cut),
    /// Value, then like each operand of a concatenation: undoes it for one of them.
    Part {
        axis: isize,
        index: usize,
    },
    /// Rows, indices, like the table: undoes a lookup, by summing.
    Scatter,
}

impl Operation {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Scalar(_) => "scalar",
            Self::Parameter(_) => "parameter",
            Self::Constant(_) => "constant",
            Self::Literal(..) => "literal",
            Self::Rank(..) => "rank",
            Self::Ranks(..) => "ranks",
            Self::Size(..) => "size",
            Self::Positions => "positions",
            Self::Elementwise(op) => op.name(),
            Self::Cast(_) => "cast",
            Self::Power(_) => "power",
            Self::Reduce(Reduction::Sum, _) => "reduce_sum",
            Self::Reduce(Reduction::Mean, _) => "reduce_mean",
            Self::Reduce(Reduction::Max, _) => "reduce_max",
            Self::Reduce(Reduction::Min, _) => "reduce_min",
            Self::Reduce(..) => "reduce",
            Self::Retype(_) => "retype",
            Self::Matmul => "matmul",
            Self::Reshape(_) | Self::ReshapeLike => "reshape",
            Self::Broadcast(_) | Self::BroadcastLike => "broadcast",
            Self::Permute(_) => "permute",
            Self::Transpose(..) => "transpose",
            Self::Squeeze(_) => "squeeze",
            Self::Unsqueeze(_) => "unsqueeze",
            Self::Slice(_) | Self::Part { .. } => "slice",
            Self::Concat(_) => "concat",
            Self::Lookup => "lookup",
            Self::Pick => "pick",
            Self::Copy(_) => "copy",
            Self::StopGradient => "stop_gradient",
            Self::Collective { kind, .. } => kind.name(),
            Self::Engine { .. } => "engine",
            Self::SumLike => "sum_like",
            Self::Unslice(_) => "unslice",
            Self::Scatter => "scatter",
        }
    }

    /// Whether the result depends on this operand's elements, and not just on its shape.
    pub fn reads(&self, operand: usize) -> bool {
        match self {
            Self::Size(..) | Self::Positions => false,
            Self::Reshape(_) | Self::ReshapeLike | Self::Broadcast(_) | Self::BroadcastLike => {
                operand == 0
            }
            Self::SumLike | Self::Unslice(_) | Self::Part { .. } => operand == 0,
            Self::Scatter => operand < 2,
            _ => true,
        }
    }

    /// The fact of a node that has no operands and costs nothing to make again.
    pub fn source(&self) -> Option<&Fact> {
        match self {
            Self::Input(fact) | Self::Scalar(fact) => Some(fact),
            Self::Parameter(fact) | Self::Constant(fact) => Some(fact),
            Self::Literal(_, fact) | Self::Rank(_, fact) | Self::Ranks(_, fact) => Some(fact),
            _ => None,
        }
    }
}

/// An exchange between the ranks of a group, along a value's first axis where it has parts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction.
    AllReduce(#[serde(with = "codec::reduce_op")] ReduceOp),
    /// Every rank gets this rank's value.
    Broadcast(usize),
    /// Every rank gets all values, one after the other.
    AllGather,
    /// Every rank gets its part of the reduction.
    ReduceScatter(#[serde(with = "codec::reduce_op")] ReduceOp),
    /// Part `r` of the result came from rank `r`.
    AllToAll,
}

impl Collective {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Broadcast(_) => "broadcast_from",
            Self::AllGather => "all_gather",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllToAll => "all_to_all",
        }
    }

    /// Whether the operation has one buffer, which is both its input and its output.
    pub(crate) fn has_one_buffer(self) -> bool {
        matches!(self, Self::AllReduce(_) | Self::Broadcast(_))
    }
}

/// One size in a new shape.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Extent {
    Fixed(usize),
    /// Whatever keeps the number of elements.
    Rest,
    /// The size of an operand's axis.
    Of(usize, usize),
}

/// Every `step`th place of `start..end` along an axis. Negative places count from its end.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Cut {
    pub axis: isize,
    pub start: isize,
    pub end: Option<isize>,
    pub step: usize,
}

impl Cut {
    pub fn range(&self, size: usize) -> Result<std::ops::Range<usize>, String> {
        let place = |at: isize| match usize::try_from(at) {
            Ok(at) => Some(at).filter(|&at| at <= size),
            Err(_) => size.checked_add_signed(at),
        };
        match (place(self.start), self.end.map_or(Some(size), place)) {
            (Some(start), Some(end)) if start <= end => Ok(start..end),
            _ => {
                let end = self.end.map_or(String::new(), |end| end.to_string());
                Err(format!("{}..{end} is not within an axis of {size}", self.start))
            }
        }
    }
}

/// A [`Scalar`] that can be hashed and saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Number {
    Float(Real),
    Signed(i64),
    Unsigned(u64),
    Bool(bool),
}

impl Number {
    /// The number as a value of `dtype`. Floats round, and nothing else may change it.
    pub fn new(scalar: Scalar, dtype: DType) -> Result<Self, String> {
        let (float, whole) = match scalar {
            Scalar::Float(x) => (x, (x.fract() == 0.0).then_some(x as i128)),
            Scalar::Int(x) => (x as f64, Some(x.into())),
            Scalar::UInt(x) => (x as f64, Some(x.into())),
            Scalar::Bool(x) => (x.into(), Some(x.into())),
            _ => return Err(format!("{scalar} is not a value of {dtype}")),
        };
        let limit = 1 << dtype.digits();
        let from = |least: i128| whole.filter(|x| (least..limit).contains(x));
        let number = match dtype.class() {
            DTypeClass::Bool => from(0).map(|x| Self::Bool(x == 1)),
            DTypeClass::Signed => from(-limit).map(|x| Self::Signed(x as i64)),
            DTypeClass::Unsigned => from(0).map(|x| Self::Unsigned(x as u64)),
            _ => Some(Self::Float(Real::new(float))),
        };
        number.ok_or_else(|| format!("{float} is not a value of {dtype}"))
    }

    pub fn scalar(self) -> Scalar {
        match self {
            Self::Float(x) => Scalar::Float(x.get()),
            Self::Signed(x) => Scalar::Int(x),
            Self::Unsigned(x) => Scalar::UInt(x),
            Self::Bool(x) => Scalar::Bool(x),
        }
    }
}
