//! MindSpore's conditions as ours, and our hits as its.

use rankwise_watch::inspect::{Condition, Measure, Threshold};

use super::tensors::summary;
use crate::client::outline::Dialect;
use crate::client::watchpoints::{Cause, Hit, Verdict};
use crate::proto::watch_condition::{Condition as Kind, Parameter};
use crate::proto::{TensorProto, WatchCondition, WatchpointHit, watchpoint_hit};

/// The bits of a hit's error code.
const HAS_NAN: i32 = 1;
const HAS_INFINITY: i32 = 2;
const NO_PREVIOUS: i32 = 4;

/// `None` if this release doesn't know it. A threshold that came as a bare value is made a parameter.
pub fn read(sent: &mut WatchCondition) -> Option<Condition> {
    let kind = Kind::try_from(sent.condition).ok()?;
    if (Kind::MaxGt..=Kind::SdLt).contains(&kind) && sent.params.is_empty() {
        let value = sent.value.into();
        sent.params.push(Parameter { name: "param".into(), value, ..Parameter::default() });
    }
    let thresholds = sent.params.iter().filter_map(|it| threshold(sent, it)).collect();
    Some(match kind {
        Kind::Nan => Condition::Nan,
        Kind::Inf => Condition::Infinity,
        Kind::Overflow | Kind::TensorGeneralOverflow => Condition::NonFinite,
        Kind::TensorInitialization => Condition::Initial(thresholds),
        Kind::TensorNotChanged => Condition::Unchanged {
            relative: setting(sent, "rtol").unwrap_or(Condition::TOLERANCES.0),
            absolute: setting(sent, "atol").unwrap_or(Condition::TOLERANCES.1),
        },
        _ => Condition::Thresholds(thresholds),
    })
}

fn setting(condition: &WatchCondition, name: &str) -> Option<f64> {
    condition.params.iter().find(|it| it.name == name && !it.disabled).map(|it| it.value)
}

/// `None` if the parameter is disabled, or only qualifies another.
fn threshold(condition: &WatchCondition, parameter: &Parameter) -> Option<Threshold> {
    let name = match parameter.name.as_str() {
        _ if parameter.disabled => return None,
        "param" => condition.condition().as_str_name(),
        name => name,
    };
    let (named, setting) = (Threshold::named(name, parameter.value)?, |it| setting(condition, it));
    let measure = match named.measure {
        Measure::RangePercentage(least, most) => {
            let (start, end) = (setting("range_start_inclusive"), setting("range_end_inclusive"));
            start.or(end)?;
            Measure::RangePercentage(start.unwrap_or(least), end.unwrap_or(most))
        }
        Measure::UpdateRatio(usual) => Measure::UpdateRatio(setting("epsilon").unwrap_or(usual)),
        other => other,
    };
    Some(Threshold { measure, ..named })
}

/// `sent` is the condition of the hit's watchpoint.
pub fn write(hit: &Hit, sent: Option<&WatchCondition>, dialect: Dialect) -> WatchpointHit {
    let (mut condition, mut error_code) = (sent.cloned(), 0);
    match (hit.verdict, sent, &mut condition, &hit.summary) {
        (Verdict::Tested, Some(sent), Some(judged), Some(summary)) => {
            for parameter in &mut judged.params {
                let Some(threshold) = threshold(sent, parameter) else { continue };
                parameter.hit = threshold.is_passed(&summary.statistics);
                parameter.actual_value = threshold.measure.of(&summary.statistics).unwrap_or(0.0);
            }
        }
        (Verdict::Untestable { non_finite, lacks_previous }, ..) => {
            error_code = (HAS_NAN * i32::from(non_finite.nan))
                | (HAS_INFINITY * i32::from(non_finite.has_infinity()))
                | (NO_PREVIOUS * i32::from(lacks_previous));
        }
        _ => {}
    }
    let cause = match hit.cause {
        Cause::Unknown => watchpoint_hit::Cause::Unknown,
        Cause::Origin => watchpoint_hit::Cause::Origin,
        Cause::PassedOn => watchpoint_hit::Cause::PassedOn,
    };
    let tensor = |name| TensorProto { finished: Some(true), ..TensorProto::from(name) };
    WatchpointHit {
        tensor: Some(tensor(&hit.tensor)),
        watch_condition: condition,
        id: hit.watchpoint,
        error_code,
        position: Some(hit.at.into()),
        cause: cause.into(),
        inputs: hit.inputs.iter().map(tensor).collect(),
        summary: hit.summary.as_ref().map(|it| summary(it, dialect)),
    }
}

#[cfg(test)]
mod tests {
    use rankwise_devices::TensorRef;
    use rankwise_watch::inspect::NonFinite;

    use super::*;
    use crate::client::tests::server::condition;
    use crate::client::watchpoints::Summary;
    use crate::model::{Name, Point};

    /// Whether a tensor hits it, and the hit that would be sent.
    fn judge(mut sent: WatchCondition, verdict: Verdict) -> (bool, WatchpointHit) {
        let [now, before] = [&[-2f32, 0.0, 1.0, 5.0], &[-2.0, 0.0, 1.0, 4.0]]
            .map(|it| TensorRef::from_slice(it, &[4]).unwrap());
        let ours = read(&mut sent).unwrap();
        let statistics = Condition::gather([&ours], now, Some(before)).unwrap();
        let is_hit = ours.is_hit(&statistics);
        let hit = Hit {
            watchpoint: 1,
            at: Point::default(),
            tensor: Name { node: "x".into(), slot: 0 },
            inputs: Vec::new(),
            cause: Cause::Unknown,
            verdict,
            summary: Some(Summary::new(now, statistics)),
        };
        (is_hit, write(&hit, Some(&sent), Dialect::Extended))
    }

    #[test]
    fn each_threshold_is_hit_from_one_side_only() {
        let from_zero = ("range_start_inclusive", 0.0);
        for (kind, name, hit, miss) in [
            (Kind::MaxGt, "param", 4.9, 5.0),
            (Kind::MaxLt, "param", 5.1, 5.0),
            (Kind::MinGt, "param", -2.1, -2.0),
            (Kind::MinLt, "param", -1.9, -2.0),
            (Kind::MaxMinGt, "param", 6.9, 7.0),
            (Kind::MaxMinLt, "param", 7.1, 7.0),
            (Kind::MeanGt, "param", 0.9, 1.0),
            (Kind::MeanLt, "param", 1.1, 1.0),
            (Kind::SdGt, "param", 2.94, 2.95),
            (Kind::SdLt, "param", 2.95, 2.94),
            (Kind::TensorInitialization, "min_lt", -1.0, -2.0),
            (Kind::TensorTooLarge, "abs_mean_gt", 1.9, 2.0),
            (Kind::TensorTooSmall, "abs_mean_lt", 2.1, 2.0),
            (Kind::TensorAllZero, "zero_percentage_ge", 25.0, 25.1),
            (Kind::TensorChangeTooLarge, "abs_mean_update_ratio_gt", 0.14, 0.15),
            (Kind::TensorChangeTooSmall, "abs_mean_update_ratio_lt", 0.15, 0.14),
            (Kind::TensorNotChanged, "rtol", 0.25, 0.24),
            (Kind::TensorNotChanged, "atol", 1.0, 0.9),
            (Kind::TensorRange, "range_percentage_lt", 75.1, 75.0),
            (Kind::TensorRange, "range_percentage_gt", 74.9, 75.0),
        ] {
            let hits = |it| judge(condition(kind, &[from_zero, (name, it)]), Verdict::Tested).0;
            assert_eq!([hit, miss].map(hits), [true, false], "{kind:?} {name}");
        }
    }

    #[test]
    fn parameters_are_alternatives_and_disabled_ones_are_left_alone() {
        let parameters = [("max_gt", 9.0), ("mean_gt", 0.0), ("min_gt", -9.0)];
        let mut sent = condition(Kind::TensorTooLarge, &parameters);
        sent.params[2].disabled = true;
        let (is_hit, hit) = judge(sent, Verdict::Tested);
        let judged = hit.watch_condition.unwrap().params;
        let verdicts = Vec::from_iter(judged.iter().map(|it| (it.hit, it.actual_value)));
        assert_eq!((is_hit, verdicts), (true, vec![(false, 5.0), (true, 1.0), (false, 0.0)]));
    }

    #[test]
    fn what_cannot_be_tested_is_an_error_code() {
        let code = |lacks_previous| {
            let non_finite = NonFinite { nan: true, positive: true, negative: false };
            let verdict = Verdict::Untestable { non_finite, lacks_previous };
            judge(condition(Kind::TensorNotChanged, &[]), verdict).1.error_code
        };
        assert_eq!([false, true].map(code), [3, 7]);
    }

    #[test]
    fn both_overflows_are_one_condition_and_an_unknown_one_is_none() {
        for kind in [Kind::Overflow, Kind::TensorGeneralOverflow] {
            assert_eq!(read(&mut condition(kind, &[])), Some(Condition::NonFinite));
        }
        assert_eq!(read(&mut WatchCondition { condition: 99, ..Default::default() }), None);
    }
}
