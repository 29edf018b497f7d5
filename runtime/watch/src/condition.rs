//! When a tensor hits a watch.

use rankwise_devices::{Result, TensorRef};

use crate::numbers::{Extras, NonFinite, Statistics};

/// What a watch looks for in a tensor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Condition {
    /// A NaN.
    Nan,
    /// An infinity.
    Infinity,
    /// Either.
    NonFinite,
    /// Any of these thresholds is passed.
    Thresholds(Vec<Threshold>),
    /// The same, before the first step and never after.
    Initial(Vec<Threshold>),
    /// No element has changed since the last step by more than both tolerances together.
    Unchanged {
        /// A fraction of its former size.
        relative: f64,
        /// A distance.
        absolute: f64,
    },
}

/// A limit on one measure of a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold {
    /// What is compared.
    pub measure: Measure,
    /// On which side of the limit that passes it.
    pub comparison: Comparison,
    /// The limit.
    pub limit: f64,
}

/// A number that describes a tensor. The first six are over its finite elements.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Measure {
    /// The greatest element.
    Max,
    /// The least element.
    Min,
    /// The greatest less the least.
    MaxMin,
    /// The mean.
    Mean,
    /// The mean absolute value.
    AbsMean,
    /// The sample standard deviation.
    Sd,
    /// The percentage of zeros.
    ZeroPercentage,
    /// The percentage of elements in this closed interval.
    RangePercentage(f64, f64),
    /// The mean absolute change since the last step, over the mean absolute value then plus this.
    UpdateRatio(f64),
}

/// How a measure must stand to a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    /// `>`
    Above,
    /// `<`
    Below,
    /// `>=`
    AtLeast,
    /// `<=`
    AtMost,
}

impl Condition {
    /// The usual relative and absolute tolerances of [`Unchanged`](Self::Unchanged).
    pub const TOLERANCES: (f64, f64) = (1e-5, 1e-8);

    /// Whether it looks only for NaNs or infinities, which needs no statistics.
    pub fn is_about_non_finite(&self) -> bool {
        matches!(self, Self::Nan | Self::Infinity | Self::NonFinite)
    }

    /// Whether it compares with the previous step.
    pub fn is_about_change(&self) -> bool {
        matches!(self, Self::Unchanged { .. })
            || self.thresholds().iter().any(|it| matches!(it.measure, Measure::UpdateRatio(_)))
    }

    /// Whether it is checked before the first step, and never after.
    pub fn is_about_initialization(&self) -> bool {
        matches!(self, Self::Initial(_))
    }

    pub(crate) fn thresholds(&self) -> &[Threshold] {
        match self {
            Self::Thresholds(thresholds) | Self::Initial(thresholds) => thresholds,
            _ => &[],
        }
    }

    /// The statistics that all of `conditions` need, from one pass. A `previous` value of another
    /// shape is ignored.
    ///
    /// # Errors
    /// If a tensor can't be read.
    pub fn gather<'a>(
        conditions: impl IntoIterator<Item = &'a Self>,
        tensor: TensorRef<'_>,
        previous: Option<TensorRef<'_>>,
    ) -> Result<Statistics> {
        let mut extras = Extras::default();
        for condition in conditions {
            if let Self::Unchanged { relative, absolute } = *condition {
                extras.tolerances.push((relative, absolute));
            }
            for threshold in condition.thresholds() {
                if let Measure::RangePercentage(start, end) = threshold.measure {
                    extras.ranges.push((start, end));
                }
            }
        }
        extras.ranges.dedup();
        Statistics::gather(tensor, previous, &extras)
    }

    /// Whether such elements alone hit it.
    pub fn is_hit_by(&self, found: NonFinite) -> bool {
        match self {
            Self::Nan => found.nan,
            Self::Infinity => found.has_infinity(),
            _ => self.is_about_non_finite() && found.any(),
        }
    }

    /// Whether a tensor hits it, of which these are the [gathered](Self::gather) statistics.
    pub fn is_hit(&self, of: &Statistics) -> bool {
        let is_hit = match *self {
            Self::Unchanged { relative, absolute } => of.is_unchanged((relative, absolute)),
            Self::Nan | Self::Infinity | Self::NonFinite => self.is_hit_by(of.non_finite()),
            _ => self.thresholds().iter().any(|threshold| threshold.is_passed(of)),
        };
        is_hit && of.count > 0
    }
}

impl Threshold {
    /// Reads a name such as `max_gt` or `abs_mean_le`.
    pub fn named(name: &str, limit: f64) -> Option<Self> {
        let (measure, comparison) = name.rsplit_once('_')?;
        let comparison = match comparison {
            "gt" => Comparison::Above,
            "lt" => Comparison::Below,
            "ge" => Comparison::AtLeast,
            "le" => Comparison::AtMost,
            _ => return None,
        };
        let measure = Measure::USUAL.into_iter().find(|it| it.name() == measure)?;
        Some(Self { measure, comparison, limit })
    }

    /// Whether the tensor has this measure, and that lies beyond the limit.
    pub fn is_passed(&self, of: &Statistics) -> bool {
        self.measure.of(of).is_some_and(|actual| match self.comparison {
            Comparison::Above => actual > self.limit,
            Comparison::Below => actual < self.limit,
            Comparison::AtLeast => actual >= self.limit,
            Comparison::AtMost => actual <= self.limit,
        })
    }
}

impl Measure {
    /// Each as its name alone means it.
    const USUAL: [Self; 9] = [
        Self::Max,
        Self::Min,
        Self::MaxMin,
        Self::Mean,
        Self::AbsMean,
        Self::Sd,
        Self::ZeroPercentage,
        Self::RangePercentage(f64::NEG_INFINITY, f64::INFINITY),
        Self::UpdateRatio(1e-9),
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Max => "max",
            Self::Min => "min",
            Self::MaxMin => "max_min",
            Self::Mean => "mean",
            Self::AbsMean => "abs_mean",
            Self::Sd => "sd",
            Self::ZeroPercentage => "zero_percentage",
            Self::RangePercentage(..) => "range_percentage",
            Self::UpdateRatio(_) => "abs_mean_update_ratio",
        }
    }

    /// Its value, unless the tensor has no finite element, or lacks the previous value that it needs.
    pub fn of(self, statistics: &Statistics) -> Option<f64> {
        let value = match self {
            Self::Max => statistics.max,
            Self::Min => statistics.min,
            Self::MaxMin => statistics.max - statistics.min,
            Self::Mean => statistics.mean,
            Self::AbsMean => statistics.abs_mean,
            Self::Sd => statistics.sd(),
            Self::ZeroPercentage => statistics.zero_percentage(),
            Self::RangePercentage(start, end) => statistics.range_percentage((start, end))?,
            Self::UpdateRatio(epsilon) => statistics.update_ratio(epsilon)?,
        };
        Some(value).filter(|value| !value.is_nan())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: [f32; 4] = [-2.0, 0.0, 1.0, 5.0];
    const BEFORE: [f32; 4] = [-2.0, 0.0, 1.0, 4.0];

    fn hits(condition: Condition, now: &[f32]) -> bool {
        let [now, before] =
            [now, &BEFORE].map(|it| TensorRef::from_slice(it, &[it.len()]).unwrap());
        condition.is_hit(&Condition::gather([&condition], now, Some(before)).unwrap())
    }

    fn any_of(limits: &[(&str, f64)]) -> Condition {
        Condition::Thresholds(
            limits.iter().map(|it| Threshold::named(it.0, it.1).unwrap()).collect(),
        )
    }

    #[test]
    fn each_comparison_takes_or_leaves_the_limit_itself() {
        let verdicts = |name| [4.9, 5.0, 5.1].map(|limit| hits(any_of(&[(name, limit)]), &NOW));
        assert_eq!(verdicts("max_gt"), [true, false, false]);
        assert_eq!(verdicts("max_ge"), [true, true, false]);
        assert_eq!(verdicts("max_le"), [false, true, true]);
        assert_eq!(verdicts("max_lt"), [false, false, true]);
        assert!(hits(any_of(&[("max_gt", 9.0), ("mean_gt", 0.0)]), &NOW));
    }

    #[test]
    fn nans_and_infinities_are_told_apart() {
        let verdicts =
            |it: Condition| [1.0, f32::NAN, -f32::INFINITY].map(|x| hits(it.clone(), &[x]));
        assert_eq!(verdicts(Condition::Nan), [false, true, false]);
        assert_eq!(verdicts(Condition::Infinity), [false, false, true]);
        assert_eq!(verdicts(Condition::NonFinite), [false, true, true]);
    }

    #[test]
    fn what_cannot_be_measured_is_no_hit() {
        let unchanged = Condition::Unchanged { relative: 0.0, absolute: 0.0 };
        assert!(hits(unchanged.clone(), &BEFORE) && !hits(unchanged, &BEFORE[..3]));
        assert!(!hits(any_of(&[("zero_percentage_ge", 0.0)]), &[]));
    }
}
