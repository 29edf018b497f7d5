//! The reductions that a caller can ask for.

use std::fmt;

/// How the ranks' elements are combined.
///
/// Integers wrap. Floats narrower than `f32` are computed in `f32`, and rounded once. A float result
/// that is NaN is always the same positive quiet NaN, so that every rank has the same bits.
///
/// Complex numbers have `Sum`, `Avg`, `ScaledSum` and `Product`.
///
/// Denormals are kept, even in a program that flushes its own. A result overflows to infinity,
/// except in `f8e4m3`, which has none and saturates at ±448.
///
/// Over shared memory, each element is summed in rank order. Between hosts the order depends on the
/// algorithm and the length, unless [`reproducible`](crate::Options::reproducible) is set.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum; for `bool`, or.
    Sum,
    /// The sum divided by the number of ranks. Integers round towards zero. Not for `bool`.
    Avg,
    /// The product; for `bool`, and.
    Product,
    /// The least element. NaN wins, and -0 is less than +0.
    Min,
    /// The greatest element. NaN wins, and +0 is greater than -0.
    Max,
    /// Bitwise and. Not for floats.
    And,
    /// Bitwise or. Not for floats.
    Or,
    /// Bitwise exclusive or. Not for floats.
    Xor,
    /// The sum times a scale, which is rounded to `f32` unless the dtype is `f64` or `complex128`.
    /// Not for integers or `bool`.
    ScaledSum(f64),
}

const NAMES: [&str; 9] = ["sum", "avg", "product", "min", "max", "and", "or", "xor", "scaled sum"];

impl ReduceOp {
    /// The number that stands for this operation in a header.
    #[inline]
    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Sum => 0,
            Self::Avg => 1,
            Self::Product => 2,
            Self::Min => 3,
            Self::Max => 4,
            Self::And => 5,
            Self::Or => 6,
            Self::Xor => 7,
            Self::ScaledSum(_) => 8,
        }
    }

    /// The name for a [`code`](Self::code), which may have come from a faulty peer.
    pub(crate) fn name_of(code: u8) -> &'static str {
        NAMES.get(usize::from(code)).copied().unwrap_or("unknown")
    }

    #[inline]
    pub(crate) fn scale(self) -> Option<f64> {
        match self {
            Self::ScaledSum(scale) => Some(scale),
            _ => None,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scale() {
            Some(scale) => write!(f, "sum scaled by {scale}"),
            None => f.pad(Self::name_of(self.code())),
        }
    }
}
