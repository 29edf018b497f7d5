//! One element's value, whatever its dtype.

use std::fmt;

use half::{bf16, f16};

use crate::complex::{complex32, complex64, complex128};
use crate::float8::{f8e4m3, f8e5m2};

/// Holds an element of any dtype exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Number {
    /// An integer, or a `bool` as 0 or 1.
    Integer(i128),
    /// A float.
    Float(f64),
    /// The real part and the imaginary one. As a real number, it is the first.
    Complex(f64, f64),
}

impl Number {
    /// The value as Rust's `as` converts it.
    #[inline]
    pub fn to_i128(self) -> i128 {
        match self {
            Self::Integer(it) => it,
            Self::Float(it) | Self::Complex(it, _) => it as i128,
        }
    }

    /// The nearest float.
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            // The same, but without a call into the compiler's library.
            Self::Integer(it) => match (i64::try_from(it), u64::try_from(it)) {
                (Ok(it), _) => it as f64,
                (_, Ok(it)) => it as f64,
                _ => it as f64,
            },
            Self::Float(it) | Self::Complex(it, _) => it,
        }
    }

    /// Whether it is neither a NaN nor an infinity.
    #[inline]
    pub fn is_finite(self) -> bool {
        match self {
            Self::Integer(_) => true,
            Self::Float(it) => it.is_finite(),
            Self::Complex(re, im) => re.is_finite() && im.is_finite(),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(it) => write!(f, "{it}"),
            Self::Float(it) => write!(f, "{it:?}"),
            Self::Complex(re, im) => {
                write!(f, "{re:?}{}{:?}i", if *im < 0.0 { '-' } else { '+' }, im.abs())
            }
        }
    }
}

/// What the table of dtypes needs of a Rust type.
pub(crate) trait Convert {
    fn number(self) -> Number;
    fn nearest(number: Number) -> Self;
}

macro_rules! convert {
    ($($($element:ty),* => $variant:ident, |$number:ident| $nearest:expr;)*) => {$($(
        impl Convert for $element {
            #[inline]
            fn number(self) -> Number {
                Number::$variant(self.into())
            }

            #[inline]
            fn nearest($number: Number) -> Self {
                $nearest
            }
        }
    )*)*};
}

convert! {
    i8, i16, i32, i64, u8, u16, u32, u64 => Integer, |it| it.to_i128() as Self;
    bool => Integer, |it| it.to_f64() != 0.0;
    f32, f64 => Float, |it| it.to_f64() as Self;
    f16, bf16, f8e4m3, f8e5m2 => Float, |it| Self::from_f32(round_to_odd(it.to_f64()));
}

/// An `f32` that rounds to a narrower float as `value` itself would. `half` has conversions from
/// `f64`, but they take what lies just beyond a tie for the tie.
#[inline]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let (found, wanted) = (f64::from(nearest).abs(), value.abs());
    let (is_beyond, is_short) = (u32::from(found > wanted), u32::from(found < wanted));
    f32::from_bits((nearest.to_bits() - is_beyond) | is_beyond | is_short)
}

macro_rules! convert_complex {
    ($($complex:ty),*) => {$(
        impl Convert for $complex {
            #[inline]
            fn number(self) -> Number {
                Number::Complex(self.re.into(), self.im.into())
            }

            #[inline]
            fn nearest(number: Number) -> Self {
                let im = if let Number::Complex(_, im) = number { im } else { 0.0 };
                Self { re: Convert::nearest(number), im: Convert::nearest(Number::Float(im)) }
            }
        }
    )*};
}

convert_complex!(complex32, complex64, complex128);
