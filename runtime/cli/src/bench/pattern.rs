//! Test data in which every element depends on its rank and its index.

use std::ops::Range;

use rankwise_devices::{DType, DTypeClass, Element, Number};

/// The test data of an element type.
///
/// A rank's term of a sum is the gap between two random posts, its own and the next rank's. The total
/// is then the gap between the outermost posts, which takes no longer to work out with more ranks.
/// A sum of bools is their or, so there each element is true on one rank at most.
pub trait Sample: Element {
    /// Keeps as many of the number's low bits as the type holds exactly.
    fn from_low_bits(number: u64) -> Self {
        let unused = if Self::DTYPE.is_integer() { 0 } else { 64 - Self::DTYPE.digits() };
        let kept = number << unused >> unused;
        Self::from_number(match Self::DTYPE.class() {
            // The parts differ, so that mixing them up shows.
            DTypeClass::Complex => Number::Complex(kept as f64, -(kept as f64)),
            _ => Number::Integer(kept.into()),
        })
    }

    /// What `rank` adds to element `index` of a sum.
    fn term(rank: usize, ranks: usize, index: usize) -> Self {
        sum_of_terms(rank..rank + 1, ranks, index)
    }

    /// The sum of all ranks' terms, exact in whatever order they are added.
    fn total(ranks: usize, index: usize) -> Self {
        sum_of_terms(0..ranks, ranks, index)
    }

    /// Element `index` of `rank`'s data, for operations that only move it.
    fn mark(rank: usize, index: usize) -> Self {
        Self::from_low_bits(noise(rank, index))
    }

    /// Some other value, to show whether an element was written at all.
    fn other(self) -> Self {
        Self::from_low_bits(u64::from(self == Self::default()))
    }
}

impl<T: Element> Sample for T {}

fn sum_of_terms<T: Sample>(of: Range<usize>, ranks: usize, index: usize) -> T {
    let post = |rank| match T::DTYPE {
        DType::Bool => u64::from(turn(ranks, index) < rank),
        dtype if dtype.is_integer() => noise(rank, index),
        dtype => rising_post(rank, ranks, index, dtype.digits()),
    };
    T::from_low_bits(post(of.end).wrapping_sub(post(of.start)))
}

fn noise(rank: usize, index: usize) -> u64 {
    // 2^64 over the golden ratio: odd, with well-mixed bits.
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let stir = |bits: u64| (bits ^ (bits >> 32)).wrapping_mul(ODD);
    let mixed = stir(stir(((rank as u64 + 1) << 44) ^ index as u64));
    mixed ^ (mixed >> 32)
}

/// Posts that rise with the rank and stay below `2^bits`, so that no partial sum is rounded.
fn rising_post(rank: usize, ranks: usize, index: usize, bits: u32) -> u64 {
    let fraction = |noise: u64| f64::from(noise as u32) / 2f64.powi(32);
    let span = ((1u64 << bits) - 1) as f64 * (1.0 - fraction(noise(ranks + 1, index)) / 2.0);
    ((rank as f64 + fraction(noise(rank, index))) / (ranks + 1) as f64 * span) as u64
}

/// Whose turn an element is. In each block of `2 * ranks`, every rank has one and half are nobody's.
fn turn(ranks: usize, index: usize) -> usize {
    let block = 2 * ranks;
    (index + noise(0, index / block) as usize % block) % block
}

#[cfg(test)]
mod tests {
    use std::ops::Add;

    use rankwise_devices::{bf16, f16};

    use super::*;

    const LEN: usize = 600;

    fn exposes_mistakes<T: Sample>(add: fn(T, T) -> T) {
        for ranks in [2, 3, 9, 40] {
            let sum = |order: &[usize]| -> Vec<T> {
                let terms = |index| order.iter().map(move |&rank| T::term(rank, ranks, index));
                (0..LEN).map(|index| terms(index).reduce(add).unwrap()).collect()
            };
            let totals: Vec<T> = (0..LEN).map(|index| T::total(ranks, index)).collect();
            let mut order: Vec<usize> = (0..ranks).collect();
            assert_eq!(sum(&order), totals, "{} on {ranks} ranks", T::DTYPE);
            order.reverse();
            assert_eq!(sum(&order), totals, "{} on {ranks} ranks, backwards", T::DTYPE);
            for at in 0..ranks {
                let mut wrong = order.clone();
                wrong[at] = order[(at + 1) % ranks];
                assert_ne!(sum(&wrong), totals, "one rank in another's place");
                wrong.remove(at);
                assert_ne!(sum(&wrong), totals, "a missing rank");
            }
            for shift in [1, 2, 8, 64, 256] {
                assert_ne!(totals[shift..], totals[..LEN - shift], "a wrong offset");
            }
        }
        let marks = |rank, from| (from..from + 32).map(|i| T::mark(rank, i)).collect::<Vec<_>>();
        assert_ne!(marks(0, 0), marks(1, 0));
        assert_ne!(marks(0, 0), marks(0, 1 << 20));
        assert!(marks(0, 0).into_iter().all(|mark| mark.other() != mark));
    }

    #[test]
    fn sums_are_exact_and_mistakes_change_them() {
        exposes_mistakes(f16::add);
        exposes_mistakes(bf16::add);
        exposes_mistakes(f32::add);
        exposes_mistakes(f64::add);
        exposes_mistakes(i8::wrapping_add);
        exposes_mistakes(u16::wrapping_add);
        exposes_mistakes(i32::wrapping_add);
        exposes_mistakes(u64::wrapping_add);
        exposes_mistakes::<bool>(|a, b| a | b);
    }

    #[test]
    fn bf16_sums_stay_exact_with_more_ranks_than_it_can_count() {
        for index in 0..20 {
            let terms = (0..4096).map(|rank| bf16::term(rank, 4096, index));
            assert_eq!(terms.reduce(bf16::add), Some(bf16::total(4096, index)));
        }
    }
}
