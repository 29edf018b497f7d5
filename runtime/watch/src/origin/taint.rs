//! What is known of a value that is not finite.

use std::sync::Arc;

use rankwise_devices::{ElementType, Tensor};
use rankwise_runtime::{NodeId, Scalar, Seen, ValueId};

use crate::numbers::NonFinite;

/// A value that is not finite, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Taint {
    /// The value.
    pub value: ValueId,
    /// What it holds.
    pub non_finite: NonFinite,
    /// The value that it has this from, which may be itself.
    pub origin: Arc<Origin>,
    /// The node that made a NaN of the origin's infinity.
    pub nan_at: Option<NodeId>,
    /// The collective or the parameter that it is about to enter, beyond which it can't be followed.
    pub escape: Option<NodeId>,
}

impl Taint {
    /// Whether it is an infinity that looks meant, and has done no harm.
    pub fn is_mask(&self) -> bool {
        self.origin.source == Source::Mask && !self.non_finite.nan && self.escape.is_none()
    }

    /// What it holds. An infinity that escapes counts as the NaN that it will become.
    pub fn effect(&self) -> NonFinite {
        NonFinite { nan: self.non_finite.nan || self.escape.is_some(), ..self.non_finite }
    }
}

/// The first value of a step to hold some NaN or infinity.
#[derive(Debug)]
#[non_exhaustive]
pub struct Origin {
    /// The value.
    pub value: ValueId,
    /// How it came to.
    pub source: Source,
    /// What it held.
    pub non_finite: NonFinite,
    /// How many events of the step had been seen.
    pub order: u64,
    /// What the node read. For a node that reads nothing, its own value.
    pub operands: Vec<Operand>,
    /// What it wrote.
    pub result: Option<Operand>,
    /// The scalars and literals that it read.
    pub numbers: Vec<(NodeId, Scalar)>,
}

/// How a value came not to be finite. Where two meet, the first kind here is the likelier fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Source {
    /// It was fed, or was in a parameter.
    Given,
    /// The node made it from finite inputs.
    Made,
    /// The node made a NaN from the infinities of this mask.
    MadeOfMask(NodeId),
    /// A collective gave it, although this rank's share was finite.
    Received,
    /// As `Made`, but by a logarithm, or by a node whose infinities have done no harm before.
    Benign,
    /// An infinity that looks meant: a constant one, or a negative one that was fed.
    Mask,
}

/// A tensor of an origin's node, as it was then.
#[derive(Debug)]
#[non_exhaustive]
pub struct Operand {
    /// The value that it is.
    pub value: ValueId,
    /// The type of its elements.
    pub element_type: ElementType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// On the host, if there was room.
    pub copy: Option<Tensor>,
}

/// The value by which taints know a tensor. A temporary goes by the node that it serves.
pub fn value_of(seen: &Seen<'_>) -> ValueId {
    seen.values.first().copied().unwrap_or(seen.maker.into())
}
