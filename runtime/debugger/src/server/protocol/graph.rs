//! The protocol's graph as ours.
//!
//! prost's decoder would have no limits on a graph that is sent here.

use std::collections::HashMap;

use prost::Message;

use super::tensors::type_name;
use crate::proto::{
    DataType, NamedValueProto, NodeProto, ParameterProto, TypeProto, ValueProto, type_proto,
};
use crate::server::graph::{Frame, Graph, Node};
use crate::server::limits::{self, clip};
use crate::server::token::hex;

/// A node's larger fields are left out, as are those that follow its first `NODE_BYTES`.
const FIELD_BYTES: usize = 16 << 10;
const NODE_BYTES: usize = 256 << 10;
/// A node's outputs, attributes and frames, and a list's items.
const LISTED: usize = 32;

/// A node, with the key by which others read it, and the keys of its inputs.
type Keyed = (String, Node, Vec<String>);

pub fn id_of(encoded: &[u8]) -> String {
    hex(&hmac_sha256::Hash::hash(encoded)[..12])
}

/// Decodes a node at a time, since a decoded message can be 300 times its size on the wire, and
/// prost has no limits.
pub fn decode(id: String, mut encoded: &[u8]) -> Result<Graph, String> {
    let (mut name, mut nodes, mut places) = (String::new(), Vec::new(), HashMap::new());
    let mut input_count = 0;
    while !encoded.is_empty() {
        let (number, payload) = field(&mut encoded)?;
        let (key, node, inputs) = match number {
            1 => operation(&lean(payload)?),
            3 => parameter(&lean(payload)?),
            5 => constant(&lean(payload)?),
            2 => {
                name = clip(&String::from_utf8_lossy(payload));
                continue;
            }
            _ => continue,
        };
        input_count += inputs.len();
        if nodes.len() == limits::GRAPH_NODES || input_count > 16 * limits::GRAPH_NODES {
            let limit = limits::GRAPH_NODES;
            return Err(format!("a graph may have {limit} nodes, and 16 times as many edges"));
        }
        places.insert(key, nodes.len());
        nodes.push((node, inputs));
    }
    let joined = nodes.into_iter().map(|(node, inputs)| Node {
        inputs: inputs.iter().filter_map(|key| places.get(key)).copied().collect(),
        ..node
    });
    Graph::new(id, name, joined.collect())
}

/// Takes one protobuf field off `rest`, and returns its number and payload.
fn field<'a>(rest: &mut &'a [u8]) -> Result<(usize, &'a [u8]), String> {
    let damaged = || "it is not a GraphProto".to_owned();
    let mut varint = || prost::decode_length_delimiter(&mut *rest).map_err(|_| damaged());
    let key = varint()?;
    let len = match key & 7 {
        0 => varint().map(|_| 0)?,
        1 => 8,
        2 => varint()?,
        5 => 4,
        _ => return Err(damaged()),
    };
    Ok((key >> 3, rest.split_off(..len).ok_or_else(damaged)?))
}

fn lean<M: Message + Default>(mut encoded: &[u8]) -> Result<M, String> {
    let (mut message, mut taken) = (M::default(), 0);
    while !encoded.is_empty() {
        let start = encoded;
        field(&mut encoded)?;
        let whole = &start[..start.len() - encoded.len()];
        if whole.len() <= FIELD_BYTES && taken + whole.len() <= NODE_BYTES {
            taken += whole.len();
            message.merge(whole).map_err(|error| error.to_string())?;
        }
    }
    Ok(message)
}

fn first_given<'a>(preferred: &'a str, otherwise: &'a str) -> String {
    clip(if preferred.is_empty() { otherwise } else { preferred })
}

fn operation(node: &NodeProto) -> Keyed {
    let attributes = node.attribute.iter().take(LISTED).map(|attribute| {
        (clip(attribute.name()), clip(&attribute.value.as_ref().map(text).unwrap_or_default()))
    });
    let described = Node {
        name: first_given(node.full_name(), node.name()),
        op: clip(node.op_type()),
        inputs: Vec::new(),
        outputs: outputs(node.output_type.as_ref()),
        attributes: attributes.collect(),
        frames: frames(node.source_address()),
        collective: node.collective(),
    };
    (clip(node.name()), described, node.input.iter().map(|input| clip(input.name())).collect())
}

fn parameter(parameter: &ParameterProto) -> Keyed {
    let described = Node {
        name: first_given(parameter.full_name(), parameter.name()),
        op: first_given(parameter.kind(), "Parameter"),
        outputs: outputs(parameter.r#type.as_ref()),
        frames: frames(parameter.source_address()),
        ..Node::default()
    };
    (clip(parameter.name()), described, Vec::new())
}

fn constant(constant: &NamedValueProto) -> Keyed {
    let value = constant.value.as_ref().map(text).filter(|text| !text.is_empty());
    let described = Node {
        name: first_given(constant.full_name(), constant.key()),
        op: "Constant".into(),
        attributes: Vec::from_iter(value.map(|value| ("value".into(), clip(&value)))),
        ..Node::default()
    };
    (clip(constant.key()), described, Vec::new())
}

/// Such as `f32[8, 16]`, for each output.
fn outputs(whole: Option<&TypeProto>) -> Vec<String> {
    let one = |output: &TypeProto| match &output.value {
        Some(type_proto::Value::TensorType(tensor)) => {
            let sizes = tensor.shape.iter().flat_map(|shape| &shape.dim).take(limits::AXES);
            let sizes = sizes.map(|it| match (it.size(), it.name()) {
                (size @ 0.., _) => size.to_string(),
                (_, name) => first_given(name, "?"),
            });
            let name = type_name(tensor.element_type(), tensor.elem_type());
            format!("{name}[{}]", Vec::from_iter(sizes).join(", "))
        }
        _ => type_name("", output.data_type()),
    };
    match whole.and_then(|whole| whole.value.as_ref()) {
        Some(type_proto::Value::SequenceType(tuple)) => {
            tuple.elem_types.iter().take(LISTED).map(one).collect()
        }
        _ => whole.map(one).into_iter().collect(),
    }
}

fn text(value: &ValueProto) -> String {
    fn shown<'a, T: ToString + 'a>(items: impl IntoIterator<Item = &'a T>) -> Vec<String> {
        items.into_iter().take(LISTED).map(T::to_string).collect()
    }
    let single = [
        shown(&value.bool_val),
        shown(&value.int_val),
        shown(&value.uint_val),
        shown(&value.float_val),
        shown(&value.double_val),
        shown(&value.str_val),
    ];
    let listed = [
        shown(&value.bool_vals),
        shown(&value.int_vals),
        shown(&value.uint_vals),
        shown(&value.float_vals),
        shown(&value.double_vals),
        shown(&value.str_vals),
        value.values.iter().take(LISTED).map(text).collect(),
    ];
    match (single.concat().pop(), listed.concat()) {
        (Some(single), _) => single,
        (None, items) if items.is_empty() && value.dtype() != DataType::DtTuple => String::new(),
        (None, items) => format!("[{}]", items.join(", ")),
    }
}

/// Reads lines of the form `# In file PATH:LINE/CODE/`.
fn frames(address: &str) -> Vec<Frame> {
    let frame = |text: &str| {
        let text = text.trim().strip_prefix("# In file ")?;
        text.match_indices(':').find_map(|(at, _)| {
            let rest = &text[at + 1..];
            let (line, code) = rest.split_once('/').unwrap_or((rest, ""));
            let (line, code) = (line.parse().ok()?, code.strip_suffix('/').unwrap_or(code));
            Some(Frame { file: clip(&text[..at]), line, code: clip(code.trim()) })
        })
    };
    address.lines().filter_map(frame).take(LISTED).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_frame_may_have_colons_and_slashes_on_either_side() {
        let found = frames("noise\n# In file /a:b/c.rs:12/  let x = a::b(1/2);/\n");
        let code = "let x = a::b(1/2);".into();
        assert_eq!(found, [Frame { file: "/a:b/c.rs".into(), line: 12, code }]);
    }

    #[test]
    fn a_graph_of_empty_nodes_is_refused_at_the_limit() {
        let encoded = [0x0a, 0].repeat(limits::GRAPH_NODES + 1);
        assert!(decode(String::new(), &encoded).err().unwrap().contains("200000 nodes"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_give_json_or_an_error(encoded in prop::collection::vec(0..48u8, 0..12)) {
            if let Ok(graph) = decode(String::new(), &encoded) {
                serde_json::from_slice::<Vec<serde_json::Value>>(&graph.json).unwrap();
            }
        }
    }
}
