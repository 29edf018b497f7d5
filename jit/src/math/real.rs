//! The primitive operations from which every function here is built.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

/// One lane of `f32` or `f64` arithmetic.
///
/// `f32` and `f64` implement this by computing; a code generator implements it with a value that
/// records each operation. Both give the same bits, because every operation has one right answer:
///
/// - Arithmetic is IEEE 754's, rounded once to nearest, with denormals. A generator must not fuse,
///   split or reorder it. `-x` flips the sign bit.
/// - A comparison with a NaN is false.
/// - The `*_bits` methods and the shifts treat the lane as an unsigned integer of its own width
///   and wrap. Their results are bit patterns, maybe those of NaNs, and must be moved unchanged.
/// - Only the sign and payload of a NaN that arithmetic gives are left open, and no function lets
///   them decide anything but another NaN's.
///
/// No function converts between types, reads a table or branches on a value, so all lanes of a
/// kernel have one width. Each required method but [`Real::fmod`] is one instruction on AVX2, NEON
/// and CUDA. A generator may override a provided method with any instruction of the same meaning.
pub(crate) trait Real:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// The outcome of a comparison.
    type Mask: Copy
        + BitAnd<Output = Self::Mask>
        + BitOr<Output = Self::Mask>
        + Not<Output = Self::Mask>;

    /// True for `f64`, false for `f32`.
    const DOUBLE: bool;

    /// The constant with this bit pattern. An `f32` takes the low half.
    fn from_pattern(bits: u64) -> Self;

    /// `self * factor + addend`, rounded once.
    fn fma(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    /// The nearest integer, ties to even.
    fn rint(self) -> Self;
    fn floor(self) -> Self;

    fn less(self, other: Self) -> Self::Mask;
    fn less_equal(self, other: Self) -> Self::Mask;
    fn equal(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;

    fn and_bits(self, other: Self) -> Self;
    fn or_bits(self, other: Self) -> Self;
    fn xor_bits(self, other: Self) -> Self;
    fn add_bits(self, other: Self) -> Self;
    fn sub_bits(self, other: Self) -> Self;
    fn shift_left(self, count: u32) -> Self;
    /// Shifts zeros in.
    fn shift_right(self, count: u32) -> Self;

    /// C's `fmod`, which is exact and so the same in every library. It is a slow call for each
    /// lane, and appears only in the `slow` of [`Real::or_rarely`].
    fn fmod(self, divisor: Self) -> Self;

    /// `slow(a, b)` in the lanes where `rare` holds, and `self` in the others.
    ///
    /// `slow` is long (up to a few hundred operations), ordinary data never needs it, and it is
    /// harmless on any lane. So a generator should run it only when some lane is rare, be it for
    /// that lane or for the whole vector. It captures nothing and never calls `or_rarely` itself.
    /// Only sine, cosine and the remainder use this.
    fn or_rarely(self, rare: Self::Mask, slow: fn(Self, Self) -> Self, a: Self, b: Self) -> Self {
        Self::select(rare, slow(a, b), self)
    }

    /// The constant nearest to `value`.
    #[inline(always)]
    fn constant(value: f64) -> Self {
        let single = u64::from((value as f32).to_bits());
        Self::from_pattern(if Self::DOUBLE { value.to_bits() } else { single })
    }

    /// `self`, but `limit` where that is less. With a NaN it is `self`: x86's `min(limit, self)`.
    #[inline(always)]
    fn at_most(self, limit: Self) -> Self {
        Self::select(limit.less(self), limit, self)
    }

    /// `self`, but `limit` where that is more. With a NaN it is `self`: x86's `max(limit, self)`.
    #[inline(always)]
    fn at_least(self, limit: Self) -> Self {
        Self::select(self.less(limit), limit, self)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and_bits(Self::from_pattern(u64::MAX >> if Self::DOUBLE { 1 } else { 33 }))
    }
}

/// Implements methods of two lanes, each by an expression.
macro_rules! binary {
    ($($name:ident($a:ident, $b:ident) -> $output:ty = $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $b: Self) -> $output {
            let $a = self;
            $value
        }
    )*};
}

macro_rules! compute {
    ($float:ty, $bits:ty) => {
        impl Real for $float {
            type Mask = bool;
            const DOUBLE: bool = <$bits>::BITS == 64;

            binary! {
                less(a, b) -> bool = a < b;
                less_equal(a, b) -> bool = a <= b;
                equal(a, b) -> bool = a == b;
                and_bits(a, b) -> Self = Self::from_bits(a.to_bits() & b.to_bits());
                or_bits(a, b) -> Self = Self::from_bits(a.to_bits() | b.to_bits());
                xor_bits(a, b) -> Self = Self::from_bits(a.to_bits() ^ b.to_bits());
                add_bits(a, b) -> Self = Self::from_bits(a.to_bits().wrapping_add(b.to_bits()));
                sub_bits(a, b) -> Self = Self::from_bits(a.to_bits().wrapping_sub(b.to_bits()));
                fmod(a, b) -> Self = a % b;
            }

            #[inline(always)]
            fn from_pattern(bits: u64) -> Self {
                Self::from_bits(bits as $bits)
            }

            #[inline(always)]
            fn fma(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                <$float>::sqrt(self)
            }

            #[inline(always)]
            fn rint(self) -> Self {
                self.round_ties_even()
            }

            #[inline(always)]
            fn floor(self) -> Self {
                <$float>::floor(self)
            }

            #[inline(always)]
            fn select(mask: bool, if_true: Self, if_false: Self) -> Self {
                if mask { if_true } else { if_false }
            }

            #[inline(always)]
            fn shift_left(self, count: u32) -> Self {
                Self::from_bits(self.to_bits() << count)
            }

            #[inline(always)]
            fn shift_right(self, count: u32) -> Self {
                Self::from_bits(self.to_bits() >> count)
            }

            #[inline(always)]
            fn or_rarely(self, rare: bool, slow: fn(Self, Self) -> Self, a: Self, b: Self) -> Self {
                if rare { slow(a, b) } else { self }
            }
        }
    };
}

compute!(f32, u32);
compute!(f64, u64);
