//! Division with a whole quotient.

use super::Real;
use super::arithmetic::{Format, c, two_to};

/// C's `fmod`: the exact remainder, with the sign of `x`.
#[inline(always)]
pub(crate) fn fmod<R: Real>(x: R, y: R) -> R {
    let (a, b) = (x.abs(), y.abs());
    let quotient = (a / b).floor();
    let rest = (-quotient).fma(b, a);
    // The division may have rounded up to a whole number.
    let rest = R::select(rest.less(c(0.0)), rest + b, rest);
    let huge = two_to::<R>(R::PRECISION).less_equal(quotient);
    R::select(a.less(b), a, rest).times_sign(x).or_rarely(huge, R::fmod, x, y)
}

/// The floor of the exact quotient, as Python's `//`: 1 over 0.1 gives 9, since that float is above
/// a tenth. Beyond the range in which every integer is a float, it is `x / y`.
#[inline(always)]
pub(crate) fn floor_div<R: Real>(x: R, y: R) -> R {
    let quotient = (x / y).floor();
    // Zero times an infinite divisor would be NaN.
    let rest = R::select(quotient.equal(c(0.0)), x, (-quotient).fma(y, x));
    let countable = quotient.abs().less_equal(two_to(R::PRECISION));
    R::select(rest.times_sign(y).less(c(0.0)) & countable, quotient - c(1.0), quotient)
}
