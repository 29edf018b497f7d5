//! What a tensor's elements are: plain numbers, or small integers that stand for real ones.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;

use crate::{DType, Error, Result};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// A number or `bool`.
    Plain(DType),
    /// An integer `q` that stands for `(q - zero_point) * scale`.
    Quantized(Quantization),
}

impl ElementType {
    /// The size of one element in bits.
    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::Plain(dtype) => dtype.size() * 8,
            Self::Quantized(quantization) => quantization.kind.bits(),
        }
    }

    /// The size of `len` elements in bytes, rounded up, unless that overflows.
    #[inline]
    pub const fn bytes(self, len: usize) -> Option<usize> {
        match self.bits() {
            4 => Some(len.div_ceil(2)),
            bits => len.checked_mul(bits / 8),
        }
    }

    /// The dtype, unless the elements are quantised.
    #[inline]
    pub const fn dtype(self) -> Option<DType> {
        match self {
            Self::Plain(dtype) => Some(dtype),
            Self::Quantized(_) => None,
        }
    }

    /// The dtype as which one element is stored. A 4-bit element has none.
    #[inline]
    pub const fn stored_as(self) -> Option<DType> {
        match self {
            Self::Plain(dtype) => Some(dtype),
            Self::Quantized(Quantization { kind: QuantizedKind::I8, .. }) => Some(DType::I8),
            Self::Quantized(Quantization { kind: QuantizedKind::U8, .. }) => Some(DType::U8),
            Self::Quantized(_) => None,
        }
    }

    #[inline]
    pub(crate) const fn alignment(self) -> usize {
        match self {
            Self::Plain(dtype) => dtype.alignment(),
            Self::Quantized(_) => 1,
        }
    }

    #[inline]
    pub(crate) const fn is_bool(self) -> bool {
        matches!(self, Self::Plain(DType::Bool))
    }
}

impl From<DType> for ElementType {
    #[inline]
    fn from(dtype: DType) -> Self {
        Self::Plain(dtype)
    }
}

impl From<Quantization> for ElementType {
    #[inline]
    fn from(quantization: Quantization) -> Self {
        Self::Quantized(quantization)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => dtype.fmt(f),
            Self::Quantized(quantization) => quantization.fmt(f),
        }
    }
}

/// The integer that holds a quantised value. Two 4-bit values share a byte, the first in the low
/// half, as in ONNX.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QuantizedKind {
    /// -128 to 127.
    I8,
    /// 0 to 255.
    U8,
    /// -8 to 7.
    I4,
    /// 0 to 15.
    U4,
}

impl QuantizedKind {
    /// Every kind.
    pub const ALL: &[QuantizedKind] = &[Self::I8, Self::U8, Self::I4, Self::U4];

    /// The size of one value in bits.
    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 8,
            Self::I4 | Self::U4 => 4,
        }
    }

    /// The integers that it can hold.
    #[inline]
    pub const fn range(self) -> RangeInclusive<i32> {
        match self {
            Self::I8 => -128..=127,
            Self::U8 => 0..=255,
            Self::I4 => -8..=7,
            Self::U4 => 0..=15,
        }
    }

    /// The integer in the low [`bits`](Self::bits) of `stored`.
    #[inline]
    pub(crate) fn decode(self, stored: u8) -> i32 {
        match self {
            Self::I8 => stored.cast_signed().into(),
            Self::U8 => stored.into(),
            Self::I4 => ((stored << 4).cast_signed() >> 4).into(),
            Self::U4 => (stored & 15).into(),
        }
    }
}

impl fmt::Display for QuantizedKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::I8 => "qi8",
            Self::U8 => "qu8",
            Self::I4 => "qi4",
            Self::U4 => "qu4",
        })
    }
}

/// How small integers stand for real numbers: `q` means `(q - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    kind: QuantizedKind,
    scale: f32,
    zero_point: i32,
}

impl Quantization {
    /// Checks the parameters.
    ///
    /// # Errors
    /// [`Error::BadQuantization`] unless the scale is finite and positive, and `kind` can hold
    /// the zero point.
    pub fn new(kind: QuantizedKind, scale: f32, zero_point: i32) -> Result<Self> {
        let reason = if !(scale.is_finite() && scale > 0.0) {
            format!("the scale must be finite and positive, not {scale}")
        } else if !kind.range().contains(&zero_point) {
            format!("the zero point of {kind} must lie in {:?}, not at {zero_point}", kind.range())
        } else {
            return Ok(Self { kind, scale, zero_point });
        };
        Err(Error::BadQuantization { reason })
    }

    /// The integer type.
    #[inline]
    pub const fn kind(self) -> QuantizedKind {
        self.kind
    }

    /// The distance between neighbouring values.
    #[inline]
    pub const fn scale(self) -> f32 {
        self.scale
    }

    /// The integer that stands for zero.
    #[inline]
    pub const fn zero_point(self) -> i32 {
        self.zero_point
    }

    /// The nearest integer for `value`. Ties go to even, the ends saturate, and NaN counts as zero.
    #[inline]
    pub fn quantize(self, value: f32) -> i32 {
        let (low, high) = self.kind.range().into_inner();
        let steps = (value / self.scale).round_ties_even() as i32;
        steps.saturating_add(self.zero_point).clamp(low, high)
    }

    /// The number that `integer` stands for.
    #[inline]
    pub fn dequantize(self, integer: i32) -> f32 {
        integer.saturating_sub(self.zero_point) as f32 * self.scale
    }
}

// The scale is never NaN or zero, so equal values have equal bits.
impl Eq for Quantization {}

impl Hash for Quantization {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.kind, self.scale.to_bits(), self.zero_point).hash(state);
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}(scale {}, zero point {})", self.kind, self.scale, self.zero_point))
    }
}
