//! The inverses of sine, cosine and tangent.

use super::Real;
use super::arithmetic::{Format, c};
use super::tables::{ASIN, ATAN, HALF_PI};

/// `quarters * pi / 2 + x + x * excess`, with the small terms added first.
#[inline(always)]
fn turned<R: Real>(quarters: R, x: R, excess: R) -> R {
    quarters.fma(HALF_PI.get(0), x) + x.fma(excess, quarters * HALF_PI.get(1))
}

/// For `a` in [0, 1], an angle as `(x, excess)`, meaning `x + x * excess`. It is `acos(a)` where
/// `steep`, which must hold above one half, and else `asin(a)`.
#[inline(always)]
fn smaller_angle<R: Real>(a: R, steep: R::Mask) -> (R, R) {
    // acos(a) = 2 asin(sqrt((1 - a) / 2))
    let square = R::select(steep, a.fma(c(-0.5), c(0.5)), a * a);
    let root = square.sqrt();
    (R::select(steep, root + root, a), square * ASIN.at(square))
}

/// The arc sine, in radians.
#[inline(always)]
pub(crate) fn asin<R: Real>(x: R) -> R {
    let steep = c::<R>(0.5).less(x.abs());
    let (angle, excess) = smaller_angle(x.abs(), steep);
    turned(R::select(steep, c(1.0), c(0.0)), R::select(steep, -angle, angle), excess).times_sign(x)
}

/// The arc cosine, in radians.
#[inline(always)]
pub(crate) fn acos<R: Real>(x: R) -> R {
    let steep = c::<R>(0.5).less(x.abs());
    let (angle, excess) = smaller_angle(x.abs(), steep);
    let quarters = R::select(steep, R::select(x.less(c(0.0)), c(2.0), c(0.0)), c(1.0));
    turned(quarters, R::select(steep, angle, -angle).times_sign(x), excess)
}

/// The angle of the point `(x, y)`, in radians.
#[inline(always)]
pub(crate) fn atan2<R: Real>(y: R, x: R) -> R {
    let (height, width) = (y.abs(), x.abs());
    let steep = width.less(height);
    let ratio = R::select(steep, width, height) / R::select(steep, height, width);
    // Two zeros, or two infinities, have no quotient.
    let diagonal = R::select(width.equal(c(0.0)), c(0.0), c(1.0));
    let ratio = R::select(width.equal(height), diagonal, ratio);
    let square = ratio * ratio;
    let one = c::<R>(1.0);
    let quarters = R::select(steep, one, one - one.times_sign(x));
    let signed = R::select(steep, -ratio, ratio).times_sign(x);
    turned(quarters, signed, square * ATAN.paired(square, square * square)).times_sign(y)
}
