//! The exponential, and the functions that are quotients of it.

use std::f64::consts::LOG2_E;

use super::Real;
use super::arithmetic::{Format, Wide, c, either};
use super::tables::{EXP, EXPM1, LN_2};

/// Arguments are clamped to this, `2 BIAS log(2)`. At its negative the scale factors are exactly
/// zero, so the minus infinities of a masked softmax take no slow path for denormals.
#[inline(always)]
pub(super) fn limit<R: Real>() -> R {
    either(176.0, 1418.0)
}

/// `e^x`.
#[inline(always)]
pub(crate) fn exp<R: Real>(x: R) -> R {
    exp_within_limit(x.at_most(limit()).at_least(-limit::<R>()))
}

/// Reduces by `log(4)`, not `log(2)`. That costs one more term, but the scale is then the square of
/// a normal number, and multiplying by that twice overflows and underflows correctly for free.
#[inline(always)]
fn exp_within_limit<R: Real>(x: R) -> R {
    let rounder = c(R::ROUNDER + f64::from(R::BIAS));
    let biased = x.fma(c(LOG2_E / 2.0), rounder);
    let n = biased - rounder;
    let ln_2 = LN_2.values::<R>();
    let r = n.fma(c(-2.0 * ln_2[1]), n.fma(c(-2.0 * ln_2[0]), x));
    let scale = biased.shift_left(R::FRACTION);
    EXP.second_order(r, r).fma(scale, scale) * scale
}

/// An exponential as `(1 + excess) * scales[0] * scales[1]`; the scales are powers of two.
pub(super) struct Exponential<R> {
    pub excess: R,
    scales: [R; 2],
}

impl<R: Real> Exponential<R> {
    /// Slower and more accurate than [`exp`]. The argument must be within [`limit`].
    #[inline(always)]
    pub fn of(x: Wide<R>) -> Self {
        let rounder = c(R::ROUNDER + f64::from(2 * R::BIAS));
        let biased = x.high.fma(c(LOG2_E), rounder);
        let minus_n = rounder - biased;
        let exact = minus_n.fma(LN_2.get(0), x.high);
        let rest = minus_n.fma(LN_2.get(1), x.low);
        let r = exact + rest;
        let half = biased.shift_right(1);
        Self {
            excess: exact + EXPM1.second_order(r, rest),
            scales: [half.shift_left(R::FRACTION), biased.sub_bits(half).shift_left(R::FRACTION)],
        }
    }

    #[inline(always)]
    pub fn scale(&self, value: R) -> R {
        value * self.scales[0] * self.scales[1]
    }
}

/// `e^x - 1`.
#[inline(always)]
pub(crate) fn expm1<R: Real>(x: R) -> R {
    let high = x.at_most(limit()).at_least(c(-40.0));
    let Exponential { excess, scales: [first, second] } =
        Exponential::of(Wide { high, low: c(0.0) });
    let inverse_of_second = c::<R>(1.0).shift_left(1).sub_bits(second);
    (first.fma(excess, first - inverse_of_second) * second).or_bits(x.sign_bit())
}

/// The hyperbolic tangent, as `m / (m + 2)` with `m = e^2|x| - 1`.
#[inline(always)]
pub(crate) fn tanh<R: Real>(x: R) -> R {
    let a = x.abs().at_most(either(10.0, 20.0));
    let rounder = c(R::ROUNDER + f64::from(R::BIAS));
    let biased = a.fma(c(2.0 * LOG2_E), rounder);
    // One part of log(2) is enough: the quotient damps the error faster than it grows.
    let r = (rounder - biased).fma(LN_2.get(0), a + a);
    let scale = biased.shift_left(R::FRACTION);
    let m = EXPM1.second_order(r, r).fma(scale, scale - c(1.0));
    (m / (m + c(2.0))).or_bits(x.sign_bit())
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub(crate) fn sigmoid<R: Real>(x: R) -> R {
    let small = exp_within_limit(x.or_bits(c(-0.0)).at_least(-limit::<R>()));
    R::select(x.less(c(0.0)), small, c(1.0)) / (small + c(1.0))
}
