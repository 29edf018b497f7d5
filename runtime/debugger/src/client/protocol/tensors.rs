//! The answers to a request for tensors.

use std::sync::Mutex;

use bytes::Bytes;
use rankwise_devices::{DType, ElementType, Tensor};
use rankwise_watch::inspect::{Statistics, dtype_of, for_each_piece};

use super::link::{Cut, Link, Outcome, Tick};
use crate::client::held::Held;
use crate::client::outline::Dialect;
use crate::client::watchpoints::Summary;
use crate::model::Name;
use crate::proto::view_cmd::Level;
use crate::proto::{self, DataType, TensorBase, TensorProto, TensorSummary, ViewCmd};
use crate::sync::lock;

pub const CHUNK_BYTES: usize = 3 << 20;

/// As what such elements travel.
pub fn sent_as(element_type: ElementType, dialect: Dialect) -> DType {
    dtype_of(element_type, dialect == Dialect::Extended)
}

pub fn data_type(dtype: DType) -> DataType {
    let name = format!("DT_{}", dtype.long_name().to_uppercase());
    DataType::from_str_name(&name).unwrap_or(DataType::DtUndefined)
}

pub fn answer(
    link: &Link,
    view: &ViewCmd,
    held: &Mutex<Held>,
    dialect: Dialect,
    tick: Tick<'_>,
) -> Outcome {
    let look_up = |request: &TensorProto| {
        let slot = match request.slot() {
            "" => 0,
            slot => slot.parse().map_err(|_| format!("the node has no output {slot:?}"))?,
        };
        lock(held)
            .look_up(&Name { node: request.node_name().into(), slot }, request.iter() == "prev")
    };
    let mut found = view.tensors.iter().map(|request| (request, look_up(request)));
    let missing = || TensorBase { shape: vec![0], ..TensorBase::default() };
    match view.level() {
        Level::Value => link.stream(
            tick,
            |mut client, chunks| async move { client.send_tensors(chunks).await },
            |send| found.try_for_each(|it| value(it.0, it.1, dialect, view.max_bytes, send)),
        ),
        Level::Base => link.stream(
            tick,
            |mut client, bases| async move { client.send_tensor_base(bases).await },
            |send| {
                let base = |(it, _): (Tensor, u64)| base(it.element_type(), it.shape(), dialect);
                found.try_for_each(|it| send(it.1.map_or(missing(), base)))
            },
        ),
        Level::Statistics => link.stream(
            tick,
            |mut client, summaries| async move { client.send_tensor_stats(summaries).await },
            |send| {
                found.try_for_each(|(_, found)| {
                    let Ok((tensor, _)) = found else {
                        return send(TensorSummary {
                            tensor_base: Some(missing()),
                            statistics: None,
                        });
                    };
                    let statistics = Statistics::of(tensor.as_ref())?;
                    send(summary(&Summary::new(tensor.as_ref(), statistics), dialect))
                })
            },
        ),
    }
}

fn value(
    request: &TensorProto,
    found: Result<(Tensor, u64), String>,
    dialect: Dialect,
    max_bytes: u64,
    send: &mut dyn FnMut(TensorProto) -> Result<(), Cut>,
) -> Result<(), Cut> {
    let mut head = TensorProto {
        node_name: request.node_name.clone(),
        slot: request.slot.clone(),
        iter: request.iter.clone(),
        truncate: request.truncate,
        finished: Some(true),
        ..TensorProto::default()
    };
    let (tensor, step) = match found {
        Ok(found) => found,
        Err(reason) => return send(TensorProto { absent: Some(reason), ..head }),
    };
    let TensorBase { data_type, shape, data_size, element_type } =
        base(tensor.element_type(), tensor.shape(), dialect);
    (head.dims, head.data_type) = (shape, Some(data_type));
    (head.element_type, head.step) = (Some(element_type), Some(step));
    let mut left = data_size as u64;
    if left == 0 || max_bytes != 0 && left > max_bytes {
        return send(head);
    }
    for_each_piece(tensor.as_ref(), dialect == Dialect::Extended, CHUNK_BYTES, |piece| {
        let content = Bytes::copy_from_slice(piece.bytes()?);
        left -= content.len() as u64;
        send(TensorProto {
            tensor_content: Some(content),
            finished: Some(left == 0),
            ..head.clone()
        })
    })
}

fn base(element_type: ElementType, shape: &[usize], dialect: Dialect) -> TensorBase {
    let dtype = sent_as(element_type, dialect);
    let data_size = shape.iter().fold(dtype.size(), |size, &axis| size.saturating_mul(axis)) as i64;
    let mut shape = Vec::from_iter(shape.iter().map(|&size| size as i64));
    if shape.is_empty() && dialect == Dialect::MindInsight {
        // Its way to write a scalar.
        shape.push(0);
    }
    TensorBase {
        data_type: data_type(dtype).into(),
        shape,
        data_size,
        element_type: dtype.to_string(),
    }
}

pub fn summary(summary: &Summary, dialect: Dialect) -> TensorSummary {
    let Summary { element_type, shape, statistics: of } = summary;
    let narrow = |count: u64| count.try_into().unwrap_or(i32::MAX);
    let exact = proto::ExactStatistics {
        count: of.count,
        negative_count: of.negative,
        positive_count: of.positive,
        zero_count: of.zero,
        nan_count: of.nan,
        neg_inf_count: of.negative_infinite,
        pos_inf_count: of.positive_infinite,
        min: of.min,
        max: of.max,
        mean: of.mean,
        sd: of.sd(),
    };
    let statistics = proto::Statistics {
        is_bool: *element_type == DType::Bool.into(),
        max_value: of.max as f32,
        min_value: of.min as f32,
        avg_value: of.mean as f32,
        count: narrow(of.count),
        neg_zero_count: narrow(of.negative),
        pos_zero_count: narrow(of.positive),
        nan_count: narrow(of.nan),
        neg_inf_count: narrow(of.negative_infinite),
        pos_inf_count: narrow(of.positive_infinite),
        zero_count: narrow(of.zero),
        exact: Some(exact),
    };
    TensorSummary {
        tensor_base: Some(base(*element_type, shape, dialect)),
        statistics: Some(statistics),
    }
}
