//! Sine and cosine.

use std::f64::consts::FRAC_2_PI;

use super::Real;
use super::arithmetic::{Format, Wide, c, two_to};
use super::tables::{COS, HALF_PI, SIN, TWO_OVER_PI};

/// The sine of an angle in radians.
#[inline(always)]
pub(crate) fn sin<R: Real>(x: R) -> R {
    sine_ahead(x.abs(), c(0.0)).times_sign(x)
}

/// The cosine of an angle in radians.
#[inline(always)]
pub(crate) fn cos<R: Real>(x: R) -> R {
    sine_ahead(x.abs(), c(1.0))
}

/// `sin(a + quarters * pi / 2)` for `a >= 0`.
#[inline(always)]
fn sine_ahead<R: Real>(a: R, quarters: R) -> R {
    let huge = two_to::<R>(if R::DOUBLE { 40 } else { 16 }).less(a);
    let slow = |a, quarters| Angle::of_huge(a, quarters).sine();
    Angle::of_moderate(a, quarters).sine().or_rarely(huge, slow, a, quarters)
}

/// A whole number of quarter turns, and a rest of about an eighth of a turn at most.
struct Angle<R> {
    /// The number, plus [`Format::ROUNDER`].
    quarters: R,
    rest: Wide<R>,
}

impl<R: Real> Angle<R> {
    /// Subtracts the multiple of `pi / 2` in three parts (Cody and Waite's method).
    #[inline(always)]
    fn of_moderate(a: R, more_quarters: R) -> Self {
        let rounder = c::<R>(R::ROUNDER) + more_quarters;
        let quarters = a.fma(c(FRAC_2_PI), rounder);
        let minus_n = rounder - quarters;
        let second = Wide::product(minus_n, HALF_PI.get(1));
        let sum = Wide::sum(minus_n.fma(HALF_PI.get(0), a), second.high);
        let low = sum.low + minus_n.fma(HALF_PI.get(2), second.low);
        Self { quarters, rest: Wide::ordered_sum(sum.high, low) }
    }

    /// Multiplies by just those digits of `2 / pi` that matter modulo 4 (Payne and Hanek's method).
    fn of_huge(a: R, more_quarters: R) -> Self {
        const WINDOW: usize = 5;
        let next_place = two_to::<R>(-R::PRECISION);
        let mut factor = a * next_place;
        let mut digits: [R; WINDOW] = std::array::from_fn(|place| TWO_OVER_PI.get(place));
        for window in TWO_OVER_PI.values::<R>().windows(WINDOW).skip(1) {
            // A factor this large is a multiple of 4, so the leading digit adds only whole turns.
            let skip = two_to::<R>(R::PRECISION + 1).less_equal(factor);
            factor = R::select(skip, factor * next_place, factor);
            for (digit, &later) in digits.iter_mut().zip(window) {
                *digit = R::select(skip, c(later), *digit);
            }
        }

        // The products may cancel almost wholly. Each is cut at fixed binary places, into pieces
        // short enough that the coarse and the middle ones add up without rounding.
        let place = R::PRECISION - 6;
        let round = |value: R, bits: i32| (value * two_to(bits)).rint() * two_to(-bits);
        let [mut coarse, mut middle, mut fine] = [c::<R>(0.0); 3];
        for digit in digits {
            let product = Wide::product(factor, digit);
            for term in [product.high, product.low] {
                let mut rest = term - round(term, -2);
                for (sum, bits) in [(&mut coarse, place), (&mut middle, 2 * place)] {
                    let piece = round(rest, bits);
                    *sum = *sum + piece;
                    rest = rest - piece;
                }
                fine = fine + rest;
            }
            factor = factor * next_place;
        }
        let n = coarse.rint();
        let sum = Wide::sum(coarse - n, middle);
        let turned = Wide::sum(sum.high, sum.low + fine);
        Self {
            quarters: n + more_quarters + c(R::ROUNDER),
            rest: turned.times(Wide::constant(&HALF_PI)).normalized(),
        }
    }

    #[inline(always)]
    fn sine(self) -> R {
        let Wide { high, low } = self.rest;
        let square = high * high;
        let sine = high + (high * square).fma(SIN.at(square), low);
        let cosine = square.fma(COS.at(square), -(high * low)) + c(1.0);
        // The lowest bit, moved to where it makes the number 2.
        let odd = self.quarters.shift_left(R::WIDTH - 1).shift_right(1).equal(c(2.0));
        R::select(odd, cosine, sine).times_sign(self.quarters.shift_left(R::WIDTH - 2))
    }
}
