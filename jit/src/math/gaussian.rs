//! The error function and its relatives.

use std::f64::consts::FRAC_1_SQRT_2;

use super::Real;
use super::arithmetic::{Format, Wide, c, either, two_to};
use super::exponential::Exponential;
use super::tables::{ERF_FAR, ERF_NEAR, ERFC, EXP2, GELU};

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
    gaussian.scale(factor.fma(excess, factor) / a.fma(c(2.0), c(1.0)))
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
    // Networks spend their time here, so Φ is just two to the power of a polynomial. It is raised
    // by 2^HEADROOM until the last step, so that it stays normal.
    const HEADROOM: i32 = 40;
    let slope = GELU.at(a);
    let rounder = c(R::ROUNDER + f64::from(HEADROOM - 1));
    let biased = a.fma(slope, rounder);
    let r = a.fma(slope, rounder - biased);
    let raised = EXP2.at(r).fma(r, c(1.0)).add_bits(biased.shift_left(R::FRACTION));
    (a * raised).fma(-two_to::<R>(-HEADROOM), positive_part)
}
