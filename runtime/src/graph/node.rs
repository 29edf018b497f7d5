//! A graph's nodes, as observers and passes read them.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use rankwise_devices::Tensor;

use super::Fact;
use super::operation::{Collective, Operation};
use crate::engine::Model;
use crate::{Error, Fault};

/// A node's place in its graph. Operands have lower numbers than their readers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// One output of one node. Only an engine has more than one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId {
    /// The node that gives it.
    pub node: NodeId,
    /// Which of that node's outputs it is.
    pub output: usize,
}

impl From<NodeId> for ValueId {
    fn from(node: NodeId) -> Self {
        Self { node, output: 0 }
    }
}

/// The call that made a node. It prints as `file:line:column`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The source file, as the compiler named it.
    pub file: Cow<'static, str>,
    /// Counted from 1.
    pub line: u32,
    /// Counted from 1.
    pub column: u32,
}

impl Location {
    #[track_caller]
    pub(crate) fn caller() -> Self {
        let caller = std::panic::Location::caller();
        Self { file: caller.file().into(), line: caller.line(), column: caller.column() }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}

/// The bulky part of a node, which a saved graph keeps apart from its text.
#[derive(Clone, Debug, Default)]
pub(crate) enum Payload {
    #[default]
    None,
    Tensor(Box<Tensor>),
    Model(Arc<dyn Model>),
}

/// One operation in a graph.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) id: NodeId,
    pub(crate) operation: Operation,
    pub(crate) payload: Payload,
    pub(crate) inputs: Vec<ValueId>,
    pub(crate) outputs: Vec<Fact>,
    pub(crate) scope: Arc<str>,
    pub(crate) label: Option<String>,
    pub(crate) location: Location,
}

impl Node {
    /// A node that has no place, operands or outputs until it joins a graph.
    #[track_caller]
    pub(crate) fn draft(operation: Operation) -> Self {
        Self {
            id: NodeId(0),
            operation,
            payload: Payload::None,
            inputs: Vec::new(),
            outputs: Vec::new(),
            scope: Arc::default(),
            label: None,
            location: Location::caller(),
        }
    }

    /// Its place in the graph.
    pub fn id(&self) -> NodeId {
        self.id
    }

    /// Its unique name: `layer1/weights` if it was given one, and otherwise `layer1/matmul#12`.
    pub fn name(&self) -> String {
        let slash = if self.scope.is_empty() { "" } else { "/" };
        match &self.label {
            Some(label) => format!("{}{slash}{label}", self.scope),
            None => format!("{}{slash}{}#{}", self.scope, self.kind(), self.id.0),
        }
    }

    /// The scopes that it was built in, joined by `/`.
    pub fn scope(&self) -> &str {
        &self.scope
    }

    /// What it does: `input`, `parameter`, `matmul`, `tanh`, `all_reduce`, `engine` and so on.
    pub fn kind(&self) -> &'static str {
        self.operation.kind()
    }

    /// Its operation and attributes, as the JSON that a saved graph holds.
    pub fn attributes(&self) -> String {
        serde_json::to_string(&self.operation).unwrap_or_default()
    }

    /// Whether its result comes from other ranks too.
    pub fn is_collective(&self) -> bool {
        matches!(self.operation, Operation::Collective { .. })
    }

    /// Which collective it is, with its reduction or root.
    pub fn collective(&self) -> Option<Collective> {
        match self.operation {
            Operation::Collective { kind, .. } => Some(kind),
            _ => None,
        }
    }

    /// Whether it is a parameter.
    pub fn is_parameter(&self) -> bool {
        matches!(self.operation, Operation::Parameter(_))
    }

    /// Its operands. Of some, such as the model for a gradient's shape, it uses the shape alone.
    pub fn inputs(&self) -> &[ValueId] {
        &self.inputs
    }

    /// What is known of its outputs.
    pub fn outputs(&self) -> &[Fact] {
        &self.outputs
    }

    /// The call that made it. A gradient's node has that of the node that it differentiates.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The model that it hosts, if it is an engine.
    pub fn model(&self) -> Option<&Arc<dyn Model>> {
        match &self.payload {
            Payload::Model(model) => Some(model),
            _ => None,
        }
    }

    /// A constant's value, or a parameter's first value.
    pub fn tensor(&self) -> Option<&Tensor> {
        match &self.payload {
            Payload::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub(crate) fn error(&self, fault: impl Into<Fault>) -> Error {
        let fault = Box::new(fault.into());
        Error::Node { node: self.name(), location: self.location.clone(), fault }
    }

    pub(crate) fn flaw(&self, reason: impl Into<String>) -> Flaw {
        Flaw(Arc::new((self.name(), self.location.clone(), reason.into())))
    }
}

/// A node that could not be built. Every value made from it carries this along.
#[derive(Clone, Debug)]
pub(crate) struct Flaw(Arc<(String, Location, String)>);

impl From<Flaw> for Error {
    fn from(flaw: Flaw) -> Self {
        let (node, location, reason) = Arc::unwrap_or_clone(flaw.0);
        Self::Node { node, location, fault: Box::new(Fault::Invalid(reason)) }
    }
}
