//! Statistics and histograms.

use serde::Serialize;

use super::array::Values;
use super::number::Number;

const BINS: usize = 48;
/// The exponent of the smallest f64.
const LEAST_EXPONENT: i32 = -1074;

/// The last four are over the finite values.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Statistics {
    pub count: u64,
    pub nan: u64,
    pub positive_infinite: u64,
    pub negative_infinite: u64,
    pub zero: u64,
    pub negative: u64,
    pub min: Option<Number>,
    pub max: Option<Number>,
    pub mean: Option<Number>,
    pub sd: Option<Number>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Histograms {
    /// Finite values, in equal bins from the least to the greatest.
    values: Vec<u64>,
    /// Bin `i` has the magnitudes from 2 to the power of `least_exponent + i`, up to twice that.
    magnitudes: Vec<u64>,
    least_exponent: i32,
    /// The index of the first NaN or infinity.
    first_non_finite: Option<Vec<usize>>,
}

pub fn summarise(values: Values<'_>) -> (Statistics, Histograms) {
    let (mut statistics, mut histograms) = (Statistics::default(), Histograms::default());
    let (mut min, mut max, mut finite) = (f64::INFINITY, f64::NEG_INFINITY, 0u64);
    for value in values.iter() {
        statistics.count += 1;
        match value {
            f64::INFINITY => statistics.positive_infinite += 1,
            f64::NEG_INFINITY => statistics.negative_infinite += 1,
            _ if value.is_nan() => statistics.nan += 1,
            _ => {
                (min, max, finite) = (min.min(value), max.max(value), finite + 1);
                statistics.zero += u64::from(value == 0.0);
                statistics.negative += u64::from(value < 0.0);
            }
        }
    }
    if finite < statistics.count {
        let first = values.iter().position(|value| !value.is_finite());
        histograms.first_non_finite = first.map(|flat| unravel(flat, &values.array.shape));
    }
    if finite == 0 {
        return (statistics, histograms);
    }

    // Values are mapped to -1..=1, where no sum overflows and little cancels.
    let (middle, radius) = (min.midpoint(max), max.midpoint(-min));
    let (mut sum, mut squares, mut magnitudes) = (0.0, 0.0, vec![0; 2100]);
    histograms.values = vec![0; if radius > 0.0 { BINS } else { 1 }];
    let last_bin = histograms.values.len() - 1;
    for value in values.iter().filter(|value| value.is_finite()) {
        let scaled = if radius > 0.0 { (value - middle) / radius } else { 0.0 };
        (sum, squares) = (sum + scaled, squares + scaled * scaled);
        histograms.values[(((scaled + 1.0) * (BINS / 2) as f64) as usize).min(last_bin)] += 1;
        if value != 0.0 {
            magnitudes[(exponent(value) - LEAST_EXPONENT) as usize] += 1;
        }
    }
    let is_used = |count: &u64| *count > 0;
    let used = magnitudes.iter().position(is_used).zip(magnitudes.iter().rposition(is_used));
    if let Some((first, last)) = used {
        histograms.magnitudes = magnitudes[first..=last].into();
        histograms.least_exponent = first as i32 + LEAST_EXPONENT;
    }
    let count = finite as f64;
    let variance = (squares - sum * sum / count).max(0.0) / (count - 1.0).max(1.0);
    (statistics.min, statistics.max) = (Some(Number(min)), Some(Number(max)));
    statistics.mean = Some(Number(middle + radius * (sum / count)));
    statistics.sd = Some(Number(radius * variance.sqrt()));
    (statistics, histograms)
}

/// The floor of the logarithm to base 2 of a finite magnitude that isn't 0.
fn exponent(value: f64) -> i32 {
    let bits = value.abs().to_bits();
    if value.is_subnormal() {
        bits.ilog2() as i32 + LEAST_EXPONENT
    } else {
        (bits >> 52) as i32 - 1023
    }
}

pub fn unravel(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (place, &size) in index.iter_mut().zip(shape).rev() {
        (*place, flat) = (flat % size, flat / size);
    }
    index
}

/// Of a difference, whose zeros are the elements that are equal.
#[derive(Serialize)]
pub struct Comparison {
    statistics: Statistics,
    histograms: Histograms,
}

pub fn compare(difference: Values<'_>) -> Comparison {
    let (statistics, histograms) = summarise(difference);
    Comparison { statistics, histograms }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rankwise_devices::DType;

    use super::super::Array;
    use super::*;

    fn of(values: &[f64]) -> (Statistics, Histograms) {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        summarise(Values::of(&Array { dtype: DType::F64, shape: vec![values.len()], bytes }))
    }

    #[test]
    fn what_is_not_finite_is_counted_and_left_out() {
        let (found, histograms) = of(&[-1.0, f64::NAN, 0.0, f64::INFINITY, 4.0]);
        assert_eq!((found.count, found.nan, found.positive_infinite, found.zero), (5, 1, 1, 1));
        assert_eq!((found.min, found.max), (Some(Number(-1.0)), Some(Number(4.0))));
        assert!((found.mean.unwrap().0 - 1.0).abs() < 1e-12);
        assert!((found.sd.unwrap().0 - 7f64.sqrt()).abs() < 1e-12);
        assert_eq!((histograms.least_exponent, histograms.magnitudes), (0, vec![1, 0, 1]));
        assert_eq!(histograms.first_non_finite, Some(vec![1]));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(2),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_finite_value_is_in_one_bin(values in prop::collection::vec(prop::num::f64::ANY, 0..9)) {
            let (found, histograms) = of(&values);
            let finite = values.iter().filter(|value| value.is_finite()).count() as u64;
            prop_assert_eq!(histograms.values.iter().sum::<u64>(), finite);
            prop_assert_eq!(histograms.magnitudes.iter().sum::<u64>(), finite - found.zero);
            prop_assert_eq!(found.mean.is_some_and(|mean| mean.0.is_finite()), finite > 0);
        }
    }
}
