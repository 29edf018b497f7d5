//! A handle to one output of a node.

use std::fmt;
use std::sync::Arc;

use rankwise_devices::{DType, DeviceId};

use super::node::Flaw;
use super::operation::Operation;
use super::{Fact, Graph, ValueId};
use crate::Result;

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
