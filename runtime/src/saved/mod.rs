//! The saved form of a graph: a safetensors file, one of whose tensors is the graph as JSON.
//!
//! Loading builds the graph anew, node by node, through the checks that any graph passes.
//!
//! The metadata has the key `rankwise.graph`. Its value is the version, a space, and the CRC-32 of
//! all that follows the header, as eight hexadecimal digits. `tests/graph/samples` has a sample of
//! each format in this module.
//!
//! | Tensor | Holds |
//! |---|---|
//! | `#graph` | The graph, as JSON in `U8` |
//! | A parameter's name | Its value |
//! | `#constantN` | The value of node `N` |
//! | `#modelN` | The bytes of model `N`, in `U8` |
//!
//! | JSON field | Contents |
//! |---|---|
//! | `nodes` | In order, operands first. Each has `op` and `at` (file, line, column), and may have `inputs`, `scope`, `name` and `model` |
//! | `functions` | Each has a `name`, `outputs` as pairs of a name and an edge, and `updates` as pairs of a node and an edge |
//! | `models` | The name of each model's format |
//!
//! An edge is a node's number and the number of its output. `op` is a variant of
//! `graph::Operation`, such as `"matmul"` or `{"reduce": ["sum", -1]}`. Floats are strings, so that
//! infinities and NaN survive. Only sources state their types and shapes. An unknown field or
//! operation is an error.

pub mod checkpoint;
pub mod container;
pub mod file;
mod scales;
mod version;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use rankwise_devices::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use self::container::{Container, Draft};
use self::scales::Scales;
use crate::engine::Model;
use crate::graph::definition::{Definition, Function};
use crate::graph::node::Payload;
use crate::graph::operation::Operation;
use crate::{Error, Graph, Location, Node, NodeId, Result, ValueId};

const VERSION: u32 = 1;
const GRAPH: &str = "#graph";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct GraphRecord {
    nodes: Vec<NodeRecord>,
    functions: Vec<FunctionRecord>,
    /// The format of each model.
    models: Vec<String>,
}

/// A node's number, and which of its outputs.
type Edge = (usize, usize);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeRecord {
    op: Operation,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    inputs: Vec<Edge>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    scope: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    model: Option<usize>,
    at: (String, u32, u32),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct FunctionRecord {
    name: String,
    outputs: Vec<(String, Edge)>,
    updates: Vec<(usize, Edge)>,
}

impl Graph {
    /// Writes the graph, with its functions, parameters and models, into one file. The file
    /// appears whole or not at all.
    ///
    /// # Errors
    /// If a session has changed a parameter, since the graph holds only the first values. Use
    /// [`Session::save`](crate::Session::save), or save the [`untrained`](Self::untrained) graph.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.outdated().check(&self.definition(), "session.save")?;
        file::save(path.as_ref(), encode(&self.definition())?, Some(VERSION))
    }

    /// What [`save`](Self::save) would write.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.outdated().check(&self.definition(), "session.to_graph()")?;
        to_bytes(&self.definition())
    }
}

fn tensor_name(node: &Node) -> String {
    if node.is_parameter() { node.name() } else { format!("#constant{}", node.id.0) }
}

fn model_name(index: usize) -> String {
    format!("#model{index}")
}

pub fn to_bytes(graph: &Definition) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let written = Draft::new(encode(graph)?, Some(VERSION))?.write(&mut bytes);
    written.map(|()| bytes).map_err(|error| Error::Format(error.to_string()))
}

fn encode(graph: &Definition) -> Result<Vec<(String, Tensor)>> {
    let host = Device::cpu();
    let row = |bytes: &[u8]| Tensor::from_bytes(&host, DType::U8, &[bytes.len()], bytes);
    let edge = |id: &ValueId| (id.node.0, id.output);
    let (mut tensors, mut nodes, mut models) = (Vec::new(), Vec::new(), Vec::new());
    let mut places = HashMap::new();
    for node in &graph.nodes {
        tensors.extend(node.tensor().map(|tensor| (tensor_name(node), tensor.clone())));
        let place =
            node.model().map(|it| *places.entry(Arc::as_ptr(it).addr()).or_insert(models.len()));
        if let Some(model) = node.model().filter(|_| place == Some(models.len())) {
            let bytes = model.to_bytes().map_err(|error| node.error(error))?;
            tensors.push((model_name(models.len()), row(&bytes)?));
            models.push(model.format().to_owned());
        }
        nodes.push(NodeRecord {
            op: node.operation.clone(),
            inputs: node.inputs.iter().map(edge).collect(),
            scope: node.scope.to_string(),
            name: node.label.clone(),
            model: place,
            at: (node.location.file.to_string(), node.location.line, node.location.column),
        });
    }
    let function = |it: &Function| FunctionRecord {
        name: it.name.clone(),
        outputs: it.output_names.iter().cloned().zip(it.outputs.iter().map(edge)).collect(),
        updates: it.updates.iter().map(|(parameter, value)| (parameter.0, edge(value))).collect(),
    };
    let functions = graph.functions.iter().map(function).collect();
    let text = serde_json::to_vec(&GraphRecord { nodes, functions, models });
    tensors.push((GRAPH.into(), row(&text.map_err(|error| Error::Format(error.to_string()))?)?));
    Ok(tensors)
}

fn read_record(file: &Container<'_>) -> Result<GraphRecord> {
    file.check_stamp(container::STAMP, VERSION, "it holds tensors, but no graph")?;
    serde_json::from_slice(file.bytes(GRAPH)?)
        .map_err(|error| Error::Format(format!("its graph can't be read: {error}")))
}

/// Opens any safetensors file for its weights. A graph or a checkpoint is checked as it is when loaded.
pub fn weights(bytes: &[u8]) -> Result<Container<'_>> {
    let mut file = Container::parse(bytes)?;
    if file.has_stamp(checkpoint::STAMP) {
        file.check_stamp(checkpoint::STAMP, checkpoint::VERSION, "")?;
    } else if file.has_stamp(container::STAMP) {
        let parameter = |record: NodeRecord| {
            let Operation::Parameter(fact) = record.op.clone() else { return None };
            let (scope, label) = (record.scope.into(), record.name);
            Some((Node { scope, label, ..Node::draft(record.op) }.name(), fact))
        };
        let parameters = read_record(&file)?.nodes.into_iter().filter_map(parameter);
        file.set_scales(Scales::of(parameters));
    }
    Ok(file)
}

/// `load_model` is given the format and the bytes of each model that the graph hosts.
pub fn decode(
    bytes: &[u8],
    load_model: impl Fn(&str, &[u8]) -> Result<Arc<dyn Model>>,
) -> Result<Definition> {
    let file = Container::parse(bytes)?;
    let record = read_record(&file)?;
    let model =
        |(index, format): (usize, &String)| load_model(format, file.bytes(&model_name(index))?);
    let models: Vec<_> = record.models.iter().enumerate().map(model).collect::<Result<_>>()?;

    let unfit = |error: Error| Error::Format(format!("its graph is not valid: {error}"));
    let value = |(node, output): Edge| ValueId { node: NodeId(node), output };
    let (host, mut graph) = (Device::cpu(), Definition::default());
    for NodeRecord { op, inputs, scope, name, model, at: (path, line, column) } in record.nodes {
        let mut node = Node {
            id: NodeId(graph.nodes.len()),
            inputs: inputs.into_iter().map(value).collect(),
            scope: scope.into(),
            label: name,
            location: Location { file: path.into(), line, column },
            ..Node::draft(op)
        };
        node.payload = match (&node.operation, model.and_then(|index| models.get(index))) {
            (Operation::Parameter(fact) | Operation::Constant(fact), _) => {
                Payload::Tensor(Box::new(file.tensor(&tensor_name(&node), fact, &host)?))
            }
            (Operation::Engine { .. }, Some(model)) => Payload::Model(model.clone()),
            _ => Payload::None,
        };
        graph.push(node).map_err(|flaw| unfit(flaw.into()))?;
    }
    for FunctionRecord { name, outputs, updates } in record.functions {
        let (names, outputs): (Vec<_>, _) =
            outputs.into_iter().map(|it| (it.0, value(it.1))).unzip();
        let updates = updates.into_iter().map(|(node, new)| (NodeId(node), value(new))).collect();
        graph
            .define(Function { name, output_names: names.into(), outputs, updates })
            .map_err(unfit)?;
    }
    Ok(graph)
}
