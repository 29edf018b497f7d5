//! What the functions share: facts of the two formats, polynomials, and sums of two floats.

use super::Real;

/// Numbers that differ between the precisions.
pub(super) struct Table {
    pub single: &'static [f64],
    pub double: &'static [f64],
}

impl Table {
    #[inline(always)]
    pub fn values<R: Real>(&self) -> &'static [f64] {
        if R::DOUBLE { self.double } else { self.single }
    }

    #[inline(always)]
    pub fn get<R: Real>(&self, index: usize) -> R {
        c(self.values::<R>()[index])
    }

    /// The polynomial with these coefficients, by Horner's rule.
    #[inline(always)]
    pub fn at<R: Real>(&self, x: R) -> R {
        let last = self.values::<R>().len() - 1;
        let mut sum: R = self.get(last);
        for index in (0..last).rev() {
            sum = sum.fma(x, self.get(index));
        }
        sum
    }

    /// The same by pairs of terms. That halves the chain of dependent operations, which is what
    /// limits a loop's speed, but rounds twice at the size of the constant term.
    #[inline(always)]
    pub fn paired<R: Real>(&self, x: R, square: R) -> R {
        let count = self.values::<R>().len();
        let pair = |first: usize| x.fma(self.get(first + 1), self.get(first));
        let last = (count - 1) / 2;
        let mut sum = if count % 2 == 1 { self.get(count - 1) } else { pair(count - 2) };
        for index in (0..last).rev() {
            sum = sum.fma(square, pair(2 * index));
        }
        sum
    }

    /// `addend + x^2 P(x)`.
    #[inline(always)]
    pub fn second_order<R: Real>(&self, x: R, addend: R) -> R {
        let square = x * x;
        square.fma(self.paired(x, square), addend)
    }
}

/// A constant. The name is short so that formulas stay readable.
#[inline(always)]
pub(super) fn c<R: Real>(value: f64) -> R {
    R::constant(value)
}

/// A constant that depends on the precision.
#[inline(always)]
pub(super) fn either<R: Real>(single: f64, double: f64) -> R {
    c(if R::DOUBLE { double } else { single })
}

/// `2^exponent`, for an exponent in the normal range.
#[inline(always)]
pub(super) fn two_to<R: Real>(exponent: i32) -> R {
    R::from_pattern(((exponent + R::BIAS) as u64) << R::FRACTION)
}

/// The layout of a float, and operations on its sign.
pub(super) trait Format: Real {
    const WIDTH: u32 = if Self::DOUBLE { 64 } else { 32 };
    const FRACTION: u32 = if Self::DOUBLE { 52 } else { 23 };
    const PRECISION: i32 = Self::FRACTION as i32 + 1;
    const BIAS: i32 = if Self::DOUBLE { 1023 } else { 127 };
    const LARGEST: f64 = if Self::DOUBLE { f64::MAX } else { f32::MAX as f64 };
    /// Adding this rounds a small number to an integer, which the sum's low bits then hold.
    const ROUNDER: f64 = (3u64 << (Self::FRACTION - 1)) as f64;

    /// Zero with the sign of `self`.
    #[inline(always)]
    fn sign_bit(self) -> Self {
        self.and_bits(c(-0.0))
    }

    /// `self`, negated if the sign bit of `other` is set.
    #[inline(always)]
    fn times_sign(self, other: Self) -> Self {
        self.xor_bits(other.sign_bit())
    }
}

impl<R: Real> Format for R {}

/// A number of twice the precision: `high + low`, with `low` much the smaller.
#[derive(Clone, Copy)]
pub(super) struct Wide<R> {
    pub high: R,
    pub low: R,
}

impl<R: Real> Wide<R> {
    /// `a + b`, exactly.
    #[inline(always)]
    pub fn sum(a: R, b: R) -> Self {
        let high = a + b;
        let from_b = high - a;
        Self { high, low: (a - (high - from_b)) + (b - from_b) }
    }

    /// `large + small`, exactly if `large` is zero or no less in magnitude than `small`.
    #[inline(always)]
    pub fn ordered_sum(large: R, small: R) -> Self {
        let high = large + small;
        Self { high, low: small - (high - large) }
    }

    /// `a * b`, exactly unless it overflows or comes near to underflow.
    #[inline(always)]
    pub fn product(a: R, b: R) -> Self {
        let high = a * b;
        Self { high, low: a.fma(b, -high) }
    }

    /// The first two parts of a constant.
    #[inline(always)]
    pub fn constant(table: &Table) -> Self {
        Self { high: table.get(0), low: table.get(1) }
    }

    #[inline(always)]
    pub fn times(self, other: Self) -> Self {
        let Self { high, low } = Self::product(self.high, other.high);
        Self { high, low: self.high.fma(other.low, self.low.fma(other.high, low)) }
    }

    #[inline(always)]
    pub fn scaled(self, factor: R) -> Self {
        let Self { high, low } = Self::product(self.high, factor);
        Self { high, low: self.low.fma(factor, low) }
    }

    /// The sum with a number of smaller magnitude. Its `low` may be a few ulp of its `high`.
    #[inline(always)]
    pub fn plus_smaller(self, other: Self) -> Self {
        let Self { high, low } = Self::ordered_sum(self.high, other.high);
        Self { high, low: low + (self.low + other.low) }
    }

    #[inline(always)]
    pub fn normalized(self) -> Self {
        Self::ordered_sum(self.high, self.low)
    }
}
