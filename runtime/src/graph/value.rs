//! A handle to one output of a node, and the graph's calls that take and give one.

use std::fmt;
use std::sync::Arc;

use rankwise_devices::{DType, DeviceId};

use super::definition::Function;
use super::node::Flaw;
use super::operation::Operation;
use super::{Fact, Graph, Node, NodeId, ValueId};
use crate::{Error, Result};

/// A tensor that a graph will compute. Methods and operators add nodes to its graph.
///
/// Operands broadcast as in NumPy, dtypes never convert by themselves, and a negative axis counts
/// from the last.
#[derive(Clone)]
#[must_use = "a value is computed only if a function needs it"]
pub struct Value {
    pub(super) graph: Graph,
    pub(super) id: Result<ValueId, Flaw>,
}

impl Value {
    /// The graph that it belongs to.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Its place in the graph, or the error of the first node on its way that could not be built.
    pub fn id(&self) -> Result<ValueId> {
        Ok(self.id.clone()?)
    }

    /// Its type, shape and device.
    pub fn fact(&self) -> Result<Fact> {
        Ok(self.graph.definition().fact(self.id()?).clone())
    }

    /// Its node's name.
    pub fn name(&self) -> Result<String> {
        Ok(self.graph.definition().node(self.id()?.node).name())
    }

    /// Names its node, within the scope that the node was built in.
    pub fn named(self, name: &str) -> Self {
        let rename = |id: ValueId| {
            Arc::make_mut(&mut self.graph.lock().definition).rename(id.node, name).map(|()| id)
        };
        Self { id: self.id.clone().and_then(rename), graph: self.graph.clone() }
    }

    /// For a parameter: the update that gives it `value` at the end of a run.
    pub fn assign(&self, value: &Value) -> Update {
        Update { parameter: self.clone(), value: value.clone() }
    }

    /// The same value, through which no gradient flows.
    #[track_caller]
    pub fn stop_gradient(&self) -> Self {
        self.then(Operation::StopGradient, &[])
    }

    /// A copy on `device`.
    #[track_caller]
    pub fn to_device(&self, device: DeviceId) -> Self {
        self.then(Operation::Copy(device), &[])
    }

    /// The size of an axis in each run, as a number of `dtype`.
    #[track_caller]
    pub fn size(&self, axis: isize, dtype: DType) -> Self {
        self.then(Operation::Size(axis, dtype), &[])
    }

    /// Adds a node with this value as its first operand.
    #[track_caller]
    pub(crate) fn then(&self, operation: Operation, others: &[&Self]) -> Self {
        self.graph.add(operation, &[&[self], others].concat())
    }

    pub(crate) fn rank(&self) -> Option<usize> {
        self.fact().ok()?.rank()
    }

    /// A stand-in for a flawed or quantised value, whose fault the next node reports.
    pub(crate) fn dtype_or_default(&self) -> DType {
        self.fact().ok().and_then(|fact| fact.dtype().ok()).unwrap_or(DType::F32)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name().and_then(|name| Ok((name, self.fact()?))) {
            Ok((name, fact)) => write!(f, "Value({name}: {fact})"),
            Err(error) => write!(f, "Value({error})"),
        }
    }
}

/// A parameter and its next value, for [`Graph::define`].
#[derive(Clone, Debug)]
#[must_use = "an update happens only in the functions that it is given to"]
pub struct Update {
    pub(super) parameter: Value,
    pub(super) value: Value,
}

impl Graph {
    /// Names a set of outputs and updates, which [`Session::run`](crate::Session::run) computes.
    ///
    /// Every node of a run sees the parameters as they were at its start. A graph's functions
    /// share its parameters, so one can train and another evaluate.
    ///
    /// A function computes only what its outputs and updates need, and ignores other feeds. An
    /// update is written in place, unless the old value is still needed after the new one is made.
    pub fn define(&self, name: &str, outputs: &[(&str, &Value)], updates: &[Update]) -> Result<()> {
        let update = |it: &Update| Ok((self.own(&it.parameter)?.node, self.own(&it.value)?));
        let function = Function {
            name: name.into(),
            output_names: outputs.iter().map(|(name, _)| name.to_string()).collect(),
            outputs: outputs.iter().map(|(_, value)| self.own(value)).collect::<Result<_>>()?,
            updates: updates.iter().map(update).collect::<Result<_>>()?,
        };
        Arc::make_mut(&mut self.lock().definition).define(function)
    }

    /// The first output of the node that was given this name, scopes included.
    pub fn value(&self, name: &str) -> Result<Value> {
        let id = self.definition().find(name).map(Node::id);
        let id = id.ok_or_else(|| Error::Argument(format!("no node is named {name:?}")))?;
        Ok(self.value_of(id.into()))
    }

    /// Every parameter, in the order of their making.
    pub fn parameters(&self) -> Vec<Value> {
        self.definition().parameters().map(|node| self.value_of(node.id.into())).collect()
    }

    pub(crate) fn value_of(&self, id: ValueId) -> Value {
        Value { graph: self.clone(), id: Ok(id) }
    }

    pub(crate) fn own(&self, value: &Value) -> Result<ValueId> {
        let id = value.id()?;
        if !Arc::ptr_eq(&self.state, &value.graph.state) {
            return Err(Error::Argument(format!("{} belongs to another graph", value.name()?)));
        }
        Ok(id)
    }

    #[track_caller]
    pub(crate) fn add(&self, operation: Operation, operands: &[&Value]) -> Value {
        let id = self.insert(Node::draft(operation), operands).map(Into::into);
        Value { graph: self.clone(), id }
    }

    #[track_caller]
    pub(super) fn refuse(&self, operation: Operation, reason: String) -> Value {
        Value { graph: self.clone(), id: Err(self.flaw(Node::draft(operation), reason)) }
    }

    pub(super) fn insert(&self, mut node: Node, operands: &[&Value]) -> Result<NodeId, Flaw> {
        node.inputs =
            operands.iter().map(|operand| operand.id.clone()).collect::<Result<_, _>>()?;
        if operands.iter().any(|operand| !Arc::ptr_eq(&self.state, &operand.graph.state)) {
            return Err(self.flaw(node, "an operand belongs to another graph".into()));
        }
        let mut state = self.lock();
        state.place(&mut node);
        Arc::make_mut(&mut state.definition).push(node)
    }
}
