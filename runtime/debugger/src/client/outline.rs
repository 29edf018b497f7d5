//! A session's graph or a probe's reports, as a server is to know them.

use std::collections::{HashMap, HashSet};

use rankwise_devices::{DType, ElementType};
use rankwise_runtime::{Node, ValueId};

use crate::numbers::dtype_of;
use crate::proto::{
    AttributeProto, DataType, GraphProto, InputProto, NodeProto, OutputProto, ParameterProto,
    TensorShapeProto, TypeProto, ValueProto, tensor_shape_proto, type_proto,
};
use crate::source::Sources;

/// What the server understands.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Dialect {
    #[default]
    MindInsight,
    Extended,
}

/// A size, unless it is unknown, and its name.
pub(crate) type Size = (Option<usize>, String);

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub name: String,
    pub kind: &'static str,
    pub is_collective: bool,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<(ElementType, Vec<Size>)>,
    pub attributes: String,
    pub file: String,
    pub line: u32,
}

impl Entry {
    pub fn of(node: &Node) -> Self {
        let size = |it: &rankwise_runtime::Dimension| match it.fixed() {
            Some(size) => (Some(size), String::new()),
            None => (None, it.to_string()),
        };
        let output = |fact: &rankwise_runtime::Fact| {
            (fact.element_type, fact.shape.iter().flatten().map(size).collect())
        };
        Self {
            name: node.name(),
            kind: node.kind(),
            is_collective: node.is_collective(),
            inputs: node.inputs().to_vec(),
            outputs: node.outputs().iter().map(output).collect(),
            attributes: if node.inputs().is_empty() && node.kind() != "literal" {
                String::new()
            } else {
                node.attributes()
            },
            file: node.location().file.to_string(),
            line: node.location().line,
        }
    }

    pub fn is_parameter(&self) -> bool {
        self.kind == "parameter"
    }
}

#[derive(Debug)]
pub(super) struct Outline {
    pub name: String,
    /// What sets its nodes' names apart from those of the rank's other graphs.
    prefix: String,
    pub entries: Vec<Entry>,
    /// The server's name for each entry that it has been told of.
    pub names: Vec<String>,
    places: HashMap<String, usize>,
    scopes: HashSet<String>,
}

impl Outline {
    pub fn new(kind: &str, number: usize, entries: Vec<Entry>) -> Self {
        // MindInsight can list no hits unless the name ends like this.
        let name = format!("{kind}_{number}");
        let prefix = if number == 0 { String::new() } else { format!("{name}/") };
        let (names, places, scopes) = Default::default();
        Self { name, prefix, entries, names, places, scopes }
    }

    /// Names the entries that are new.
    pub fn christen(&mut self, dialect: Dialect) {
        let new = self.names.len()..self.entries.len();
        let names = Vec::from_iter(self.entries[new.clone()].iter().map(|it| match dialect {
            Dialect::Extended => format!("{}{}", self.prefix, it.name),
            Dialect::MindInsight => for_mindinsight(&self.prefix, it),
        }));
        for name in names.iter().filter(|_| dialect == Dialect::MindInsight) {
            self.scopes.extend(name.match_indices('/').map(|(end, _)| name[..end].to_owned()));
        }
        for (place, mut name) in new.zip(names) {
            while self.places.contains_key(&name) || self.scopes.contains(&name) {
                name += &format!("~{place}");
            }
            self.places.insert(name.clone(), place);
            self.names.push(name);
        }
    }

    /// MindInsight moves a parameter into the scope of each node that reads it.
    pub fn find(&self, name: &str, dialect: Dialect) -> Option<usize> {
        let moved = name.rsplit_once('/').filter(|_| dialect == Dialect::MindInsight);
        self.places.get(name).or_else(|| self.places.get(moved?.1)).copied()
    }

    pub fn encode(&self, dialect: Dialect) -> GraphProto {
        let mut graph = GraphProto { name: Some(self.name.clone()), ..GraphProto::default() };
        graph.root_name.clone_from(&graph.name);
        let (mut sources, mut is_read) = (Sources::default(), vec![false; self.entries.len()]);
        self.entries.iter().flat_map(|it| &it.inputs).for_each(|it| is_read[it.node.0] = true);
        let id = |place: usize| {
            let is_named = self.entries[place].is_parameter();
            if is_named && dialect == Dialect::MindInsight {
                self.names[place].clone()
            } else {
                (place + 1).to_string()
            }
        };
        for (place, (entry, name)) in self.entries.iter().zip(&self.names).enumerate() {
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
                op_type: Some(entry.kind.into()),
                scope: Some(name.rsplit_once('/').map_or("", |it| it.0).into()),
                attribute: Vec::from_iter(attribute(&entry.attributes)),
                output_type: r#type,
                full_name,
                source_address,
                collective: entry.is_collective.then_some(true),
                ..NodeProto::default()
            });
        }
        graph
    }
}

/// It refuses some characters, and tells weights and gradients by their names.
fn for_mindinsight(prefix: &str, entry: &Entry) -> String {
    let is_refused = |it: char| "<>\":".contains(it) || it.is_control();
    let parts = entry.name.split('/').filter(|part| !part.is_empty());
    let name = Vec::from_iter(parts).join("/").replace(is_refused, "_");
    if entry.is_parameter() {
        let name = format!("{prefix}{name}").replace('/', ".");
        let is_weight = name.ends_with(".weight") || name.ends_with(".bias");
        return if is_weight { name } else { name + ".weight" };
    }
    match name.strip_prefix("gradients/") {
        Some(rest) => format!("Gradients/{prefix}{rest}"),
        None => format!("Default/{prefix}{name}"),
    }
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
            elem_type: Some(data_type(dialect.dtype(*element_type)).into()),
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

impl Dialect {
    /// As what such elements travel.
    pub fn dtype(self, element_type: ElementType) -> DType {
        dtype_of(element_type, self == Self::Extended)
    }
}

pub(super) fn data_type(dtype: DType) -> DataType {
    let name = format!("DT_{}", dtype.long_name().to_uppercase());
    DataType::from_str_name(&name).unwrap_or(DataType::DtUndefined)
}
