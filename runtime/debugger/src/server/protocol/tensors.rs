//! The protocol's tensors, statistics and hits as ours.

use rankwise_devices::DType;

use crate::model::{Name, Point};
use crate::proto::{self, DataType, TensorProto, TensorSummary, WatchpointHit, watchpoint_hit};
use crate::server::job::{Evidence, Hit};
use crate::server::limits::{self, clip};
use crate::server::tensor::{Array, Content, Number, Statistics};

/// From a tensor's last piece and all its bytes, unless they were more than `limit`.
pub fn value(last: &TensorProto, bytes: Option<Vec<u8>>, limit: usize) -> Result<Content, String> {
    let name = type_name(last.element_type(), last.data_type());
    let absent = || match last.absent() {
        "" => "the rank holds no such value".to_owned(),
        reason => clip(reason),
    };
    let is_empty = bytes.as_ref().is_some_and(Vec::is_empty);
    let Ok(dtype) = name.parse::<DType>() else {
        return Err(if is_empty { absent() } else { format!("{name} values can't be shown") });
    };
    // MindSpore writes a scalar's shape as [0].
    let shape = shape(if last.dims == [0] && !is_empty { &[] } else { &last.dims })?;
    let size = shape.iter().try_fold(dtype.size(), |size, &axis| size.checked_mul(axis));
    match (size, bytes) {
        (Some(size), Some(mut bytes)) if size == bytes.len() && last.absent().is_empty() => {
            bytes.shrink_to_fit();
            Ok(Content::of(Array { dtype, shape, bytes }))
        }
        (Some(size), _) if size > limit => Ok(Content::outline(name, shape, None)),
        _ if is_empty => Err(absent()),
        _ => Err(format!("the bytes sent are not those of {dtype}{shape:?}")),
    }
}

pub fn summary(summary: &TensorSummary) -> Result<Content, String> {
    let (Some(base), Some(sent)) = (&summary.tensor_base, &summary.statistics) else {
        return Err("the rank has no statistics of it".into());
    };
    let dtype = type_name(&base.element_type, base.data_type.try_into().unwrap_or_default());
    Ok(Content::outline(dtype, shape(&base.shape)?, Some(statistics(sent))))
}

pub fn hit(rank: u32, sent: &WatchpointHit) -> Hit {
    let Point { step, order } = sent.position.map(Point::from).unwrap_or_default();
    let parameters = sent.watch_condition.iter().flat_map(|condition| &condition.params);
    let findings = parameters.filter(|it| it.hit).take(limits::HIT_DETAILS);
    let findings = findings.map(|it| (clip(&it.name), Number(it.value), Number(it.actual_value)));
    let evidence = |tensor: &TensorProto| Evidence {
        name: Name { node: clip(tensor.node_name()), slot: tensor.slot().parse().unwrap_or(0) },
        id: None,
    };
    let mut tensors = vec![evidence(sent.tensor.as_ref().unwrap_or(&TensorProto::default()))];
    tensors.extend(sent.inputs.iter().take(limits::HIT_DETAILS).map(evidence));
    Hit {
        rank,
        step,
        order,
        watchpoint: sent.id,
        is_origin: sent.cause() == watchpoint_hit::Cause::Origin,
        is_passed_on: sent.cause() == watchpoint_hit::Cause::PassedOn,
        error_code: sent.error_code,
        findings: findings.collect(),
        statistics: sent.summary.as_ref().and_then(|it| summary(it).ok()?.statistics),
        tensors,
        ..Hit::default()
    }
}

fn statistics(sent: &proto::Statistics) -> Statistics {
    let count = |count: i32| count.try_into().unwrap_or(0);
    let exact = sent.exact.unwrap_or_else(|| proto::ExactStatistics {
        count: count(sent.count),
        negative_count: count(sent.neg_zero_count),
        positive_count: count(sent.pos_zero_count),
        zero_count: count(sent.zero_count),
        nan_count: count(sent.nan_count),
        neg_inf_count: count(sent.neg_inf_count),
        pos_inf_count: count(sent.pos_inf_count),
        min: sent.min_value.into(),
        max: sent.max_value.into(),
        mean: sent.avg_value.into(),
        sd: f64::NAN,
    });
    let infinite = exact.pos_inf_count.saturating_add(exact.neg_inf_count);
    let has_finite = exact.count > infinite.saturating_add(exact.nan_count);
    let known = |value: f64| (has_finite && !value.is_nan()).then_some(Number(value));
    Statistics {
        count: exact.count,
        nan: exact.nan_count,
        positive_infinite: exact.pos_inf_count,
        negative_infinite: exact.neg_inf_count,
        zero: exact.zero_count,
        negative: exact.negative_count,
        min: known(exact.min),
        max: known(exact.max),
        mean: known(exact.mean),
        sd: known(exact.sd),
    }
}

fn shape(dims: &[i64]) -> Result<Vec<usize>, String> {
    if dims.len() > limits::AXES {
        return Err(format!("a tensor may have {} axes, not {}", limits::AXES, dims.len()));
    }
    let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
    // An axis of 0 must not hide that the others overflow.
    let fits = |shape: &Vec<usize>| {
        shape.iter().try_fold(1isize, |len, &size| len.checked_mul(size.max(1) as isize)).is_some()
    };
    shape.filter(fits).ok_or_else(|| format!("no tensor has the shape {dims:?}"))
}

/// rankwise's name for a type: the one that was sent, or else that of the protocol's number.
pub fn type_name(sent: &str, number: DataType) -> String {
    if !sent.is_empty() {
        return clip(sent);
    }
    let name = number.as_str_name().trim_start_matches("DT_").to_lowercase();
    name.parse::<DType>().map_or(name, |dtype| dtype.to_string())
}
