//! Single numbers: constants, and the arguments of a call.

use std::fmt;

use half::{bf16, f16};
use rankwise_devices::{DType, DTypeClass, float_mode};

use crate::{Error, Result};

/// A number, before it is given a dtype.
///
/// A float dtype takes the nearest value. Any other must hold the number exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Scalar {
    Float(f64),
    Int(i64),
    UInt(u64),
    Bool(bool),
}

impl Scalar {
    /// The bits of this number as kernels hold a `dtype`: small floats as `f32`, integers
    /// extended to 64 bits, and `true` as all ones.
    pub(crate) fn bits(self, dtype: DType) -> Result<u64> {
        let whole = match self {
            Self::Float(value) => (value as i128 as f64 == value).then_some(value as i128),
            Self::Int(value) => Some(value.into()),
            Self::UInt(value) => Some(value.into()),
            Self::Bool(value) => Some(value.into()),
        };
        let (single, double) = match (self, whole) {
            (Self::Float(value), _) => (value as f32, value),
            (_, whole) => whole.map_or((0.0, 0.0), |whole| (whole as f32, whole as f64)),
        };
        // Rounding to odd first keeps the second rounding from going the wrong way.
        let odd = || {
            let (beyond, inexact) = match whole.filter(|_| !matches!(self, Self::Float(_))) {
                Some(whole) => ((single as i128).abs() > whole.abs(), single as i128 != whole),
                None => (f64::from(single).abs() > double.abs(), f64::from(single) != double),
            };
            f32::from_bits((single.to_bits() - u32::from(beyond)) | u32::from(inexact))
        };
        let single = match dtype {
            DType::F64 => return Ok(double.to_bits()),
            DType::F32 => single,
            DType::F16 => f16::from_f32(odd()).to_f32(),
            DType::BF16 => bf16::from_f32(odd()).to_f32(),
            _ => {
                let (least, most) = range(dtype);
                let whole = whole.filter(|whole| (least..=most).contains(whole));
                let whole = whole.ok_or(Error::Unrepresentable { value: self, dtype })?;
                return Ok(if dtype == DType::Bool { -whole } else { whole } as u64);
            }
        };
        Ok(single.to_bits().into())
    }
}

/// The least and the greatest value of an integer dtype or `bool`.
pub(crate) fn range(dtype: DType) -> (i128, i128) {
    let end = 1 << dtype.digits();
    (if dtype.class() == DTypeClass::Signed { -end } else { 0 }, end - 1)
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Int(value) => value.fmt(f),
            Self::UInt(value) => value.fmt(f),
            Self::Bool(value) => value.fmt(f),
        }
    }
}

macro_rules! conversions {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

conversions! {
    Float: f16, bf16, f64;
    Int: i8, i16, i32, i64;
    UInt: u8, u16, u32, u64;
    Bool: bool;
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Self {
        Self::Float(float_mode::standard(|| value.into()))
    }
}

impl From<isize> for Scalar {
    fn from(value: isize) -> Self {
        Self::Int(value as i64)
    }
}

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        Self::UInt(value as u64)
    }
}
