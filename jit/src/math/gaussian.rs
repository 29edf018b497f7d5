//! The error function and its relatives.

use std::f64::consts::FRAC_1_SQRT_2;

use super::Real;
use super::arithmetic::{Format, Wide, c, either, two_to};
use super::exponential::Exponential;
use super::tables::{
    ERF_FAR, ERF_NEAR, ERFC, EXP2, GELU_DENOMINATOR, GELU_NUMERATOR, GELU_POWER, GELU_STEP,
};

/// The error function.
#[inline(always)]
pub(crate) fn erf<R: Real>(x: R) -> R {
    let a = x.abs().at_most(either(4.0, 6.0));
    let near = a.fma(ERF_NEAR.at(a * a), a);
    let exponent = ERF_FAR.at(a - c(1.0));
    let rounder = c(R::ROUNDER + f64::from(R::BIAS));
    let biased = exponent + rounder;
    let r = exponent - (biased - rounder);
    let far = (-EXP2.at(r).fma(r, c(1.0))).fma(biased.shift_left(R::FRACTION), c(1.0));
    R::select(a.less(c(1.0)), near, far).or_bits(x.sign_bit())
}

/// `factor * erfc(a)` for `a >= 0`. The square comes apart, as it must not be rounded.
#[inline(always)]
fn tail<R: Real>(factor: R, a: R, minus_square: Wide<R>) -> R {
    let gaussian = Exponential::of(minus_square);
    let p = ERFC.at((a / (a + c(3.0))).fma(c(2.0), c(-1.0)));
    let excess = p.fma(gaussian.excess, p) + gaussian.excess;
    // (1 + excess) / (1 + 2 a), refined by a remainder in which neither sum is rounded.
    let inverse = c::<R>(0.5) / (a + c(0.5));
    let rough = excess.fma(inverse, inverse);
    let remainder = (a * c(-2.0)).fma(rough, c::<R>(1.0) - rough) + excess;
    gaussian.scale(factor * remainder.fma(inverse, rough))
}

/// `1 - erf(x)`.
#[inline(always)]
pub(crate) fn erfc<R: Real>(x: R) -> R {
    let a = x.abs().at_most(either(10.5, 27.5));
    let upper = tail(c(1.0), a, Wide::product(a, -a));
    R::select(x.less(c(0.0)), c::<R>(2.0) - upper, upper)
}

/// `x Φ(x)`, with Φ the normal distribution. It is computed as `max(x, 0) - |x| Φ(-|x|)`, which
/// does not cancel for negative `x` as `1 + erf` does.
#[inline(always)]
pub(crate) fn gelu<R: Real>(x: R) -> R {
    let a = x.abs().at_most(either(14.5, 38.75));
    let positive_part = x.at_least(c(0.0));
    if R::DOUBLE {
        let half = a * c(0.5);
        let deficit = tail(half, a * c(FRAC_1_SQRT_2), Wide::product(a, -half));
        return (positive_part - deficit).or_bits(x.sign_bit());
    }
    // Networks spend their time here, so Φ(-a) is a short power times a short quotient, which the
    // processor works out side by side. The quotient also makes up for the step's being inexact.
    let step = f64::from(GELU_STEP.single[0] as f32);
    let rounded = (a * a).fma(c(-1.0 / step), c(R::ROUNDER));
    let rest = a.fma(a, rounded.fma(c(step), c(-R::ROUNDER * step)));
    // The power is 2^32 too large and the quotient 2^8, so that neither underflows early.
    let power = GELU_POWER.at(rest).fma(rest, two_to(32));
    let power = power.add_bits(rounded.shift_left(R::FRACTION));
    let quotient = a * GELU_NUMERATOR.at(a) / GELU_DENOMINATOR.at(a);
    (quotient * power).fma(-two_to::<R>(-40), positive_part)
}
