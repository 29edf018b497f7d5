//! An outline as the protocol's graph.

use bytes::Bytes;
use prost::Message;
use rankwise_devices::ElementType;
use rankwise_runtime::ValueId;
use rankwise_watch::inspect::Sources;

use super::connection::Client;
use super::link::{Link, Outcome, Tick};
use super::tensors::{CHUNK_BYTES, data_type, sent_as};
use crate::client::outline::{Dialect, Entry, Outline, Size};
use crate::proto::{
    AttributeProto, Chunk, DataType, GraphProto, InputProto, NodeProto, OutputProto,
    ParameterProto, TensorShapeProto, TypeProto, ValueProto, tensor_shape_proto, type_proto,
};

/// A graph that is ready to be sent.
pub struct Encoded(Bytes);

pub(super) fn send(link: &Link, graphs: Vec<Encoded>, tick: Tick<'_>) -> Outcome {
    let is_one = graphs.len() == 1;
    let call = |mut client: Client, chunks| async move {
        if is_one {
            client.send_graph(chunks).await
        } else {
            client.send_multi_graphs(chunks).await
        }
    };
    link.stream(tick, call, |send| {
        for Encoded(mut rest) in graphs {
            while !rest.is_empty() {
                let buffer = rest.split_to(CHUNK_BYTES.min(rest.len()));
                send(Chunk { buffer, finished: rest.is_empty() })?;
            }
        }
        Ok(())
    })
}

pub fn encode(outline: &Outline, dialect: Dialect) -> Encoded {
    let mut graph = GraphProto { name: Some(outline.name.clone()), ..GraphProto::default() };
    graph.root_name.clone_from(&graph.name);
    let (mut sources, mut is_read) = (Sources::default(), vec![false; outline.entries.len()]);
    outline.entries.iter().flat_map(|it| &it.inputs).for_each(|it| is_read[it.node.0] = true);
    let id = |place: usize| {
        let is_named = outline.entries[place].is_parameter();
        if is_named && dialect == Dialect::MindInsight {
            outline.names[place].clone()
        } else {
            (place + 1).to_string()
        }
    };
    for place in outline.in_order() {
        let (entry, name) = (&outline.entries[place], &outline.names[place]);
        let code = sources.line(&entry.file, entry.line).unwrap_or_default();
        let source_address = Some(format!("# In file {}:{}/{code}/", entry.file, entry.line));
        let (full_name, r#type) = (Some(name.clone()), Some(type_of(entry, dialect)));
        if entry.is_parameter() {
            let (name, kind) = (Some(id(place)), Some("Parameter".into()));
            let default_val = None;
            let parameter =
                ParameterProto { name, r#type, default_val, full_name, source_address, kind };
            graph.parameters.push(parameter);
            continue;
        }
        if !is_read[place] {
            graph.outputs.push(OutputProto { name: Some(id(place)), r#type: r#type.clone() });
        }
        let input = |it: &ValueId| InputProto { name: Some(id(it.node.0)), r#type: None };
        graph.node.push(NodeProto {
            input: entry.inputs.iter().map(input).collect(),
            name: Some(id(place)),
            op_type: Some(entry.kind.clone()),
            scope: Some(name.rsplit_once('/').map_or("", |it| it.0).into()),
            attribute: Vec::from_iter(attribute(&entry.attributes)),
            output_type: r#type,
            full_name,
            source_address,
            collective: entry.is_collective.then_some(true),
            ..NodeProto::default()
        });
    }
    Encoded(graph.encode_to_vec().into())
}

/// An operation with no settings is only its name, which has no braces.
fn attribute(json: &str) -> Option<AttributeProto> {
    let (dtype, str_val) = (Some(DataType::DtString.into()), Some(json.into()));
    let value = Some(ValueProto { dtype, str_val, ..ValueProto::default() });
    json.starts_with('{').then(|| AttributeProto { name: Some("operation".into()), value })
}

fn type_of(entry: &Entry, dialect: Dialect) -> TypeProto {
    let tensor = |(element_type, shape): &(ElementType, Vec<Size>)| {
        let dimension = |(size, name): &Size| tensor_shape_proto::Dimension {
            size: Some(size.map_or(-1, |size| size as i64)),
            name: Some(name.clone()).filter(|name| !name.is_empty()),
        };
        let tensor = type_proto::Tensor {
            elem_type: Some(data_type(sent_as(*element_type, dialect)).into()),
            shape: Some(TensorShapeProto { dim: shape.iter().map(dimension).collect() }),
            element_type: Some(element_type.to_string()),
        };
        let value = Some(type_proto::Value::TensorType(tensor));
        TypeProto { data_type: Some(DataType::DtTensor.into()), value }
    };
    if let [only] = &entry.outputs[..] {
        return tensor(only);
    }
    let sequence = type_proto::Sequence { elem_types: entry.outputs.iter().map(tensor).collect() };
    let value = Some(type_proto::Value::SequenceType(sequence));
    TypeProto { data_type: Some(DataType::DtTuple.into()), value }
}
