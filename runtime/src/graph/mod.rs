//! The graph that a user builds: named, scoped nodes, whose shapes may have names in them.

mod arithmetic;
mod communicate;
pub(crate) mod definition;
pub(crate) mod hosting;
pub(crate) mod infer;
mod layers;
pub(crate) mod node;
pub(crate) mod operation;
pub(crate) mod outdated;
mod rearrange;
pub(crate) mod shapes;
mod value;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rankwise_devices::{DType, DeviceId, ElementType, Tensor};
use rankwise_jit::Scalar;

pub use self::arithmetic::Operand;
pub use self::communicate::WORLD;
use self::definition::{Definition, Function};
pub use self::hosting::EngineCall;
pub use self::node::{Fact, Location, Node, NodeId, ValueId};
use self::node::{Flaw, Payload};
pub use self::operation::Collective;
use self::operation::{Number, Operation};
use self::outdated::Outdated;
pub use self::value::{Update, Value};
use crate::engine::Dimension;
use crate::{Error, Result};

/// The longest name of a node, with its scopes.
const MAX_NAME_BYTES: usize = 512;

/// A shape of numbers, names and `..`, which stands for an unknown size.
///
/// ```
/// use rankwise_runtime::{Dimension, shape};
///
/// assert_eq!(shape!["batch", 4, ..], ["batch".into(), Dimension::Fixed(4), Dimension::Unknown]);
/// ```
#[macro_export]
macro_rules! shape {
    ($($size:expr),* $(,)?) => {{
        let shape: Vec<$crate::Dimension> = vec![$($crate::Dimension::from($size)),*];
        shape
    }};
}

/// A graph under construction. Clones are handles to the same graph.
///
/// Building never panics. A node whose operands don't fit gives a [`Value`] that carries the
/// error, as does every value made from it, and [`define`](Self::define) returns it.
#[derive(Clone)]
pub struct Graph {
    state: Arc<Mutex<State>>,
    device: DeviceId,
}

#[derive(Default)]
struct State {
    /// Shared with sessions, and copied if the graph grows while they live.
    definition: Arc<Definition>,
    outdated: Outdated,
    scope: Arc<str>,
    /// Stands in for the caller while gradients are built.
    location: Option<Location>,
}

impl State {
    fn place(&self, node: &mut Node) {
        node.id = NodeId(self.definition.nodes.len());
        node.scope = self.scope.clone();
        if let Some(location) = &self.location {
            node.location = location.clone();
        }
    }
}

impl Graph {
    /// An empty graph on the CPU.
    pub fn new() -> Self {
        Self::on(DeviceId::Cpu)
    }

    /// An empty graph whose inputs, numbers and engines are on `device` unless they say otherwise.
    pub fn on(device: DeviceId) -> Self {
        Self { state: Arc::default(), device }
    }

    pub(crate) fn from_definition(definition: Arc<Definition>) -> Self {
        let state = State { definition, ..State::default() };
        Self { state: Arc::new(Mutex::new(state)), device: DeviceId::Cpu }
    }

    /// A copy with every node on `device`, wherever each was built. A session copies the parameters
    /// and constants there. So one saved graph serves the CPU, and each rank's GPU.
    pub fn to_device(&self, device: DeviceId) -> Self {
        let copy = Self::from_definition(Arc::new(self.definition().on(device)));
        copy.lock().outdated = self.outdated();
        Self { device, ..copy }
    }

    /// A copy that can be saved or hosted with its parameters' first values, though a session has
    /// changed them. [`Session::to_graph`](crate::Session::to_graph) gives one with the session's.
    pub fn untrained(&self) -> Self {
        Self { device: self.device, ..Self::from_definition(self.definition()) }
    }

    /// The device that [`on`](Self::on) gave.
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// A tensor that is fed at each run. Sizes that aren't fixed may change from run to run.
    #[track_caller]
    pub fn input(
        &self,
        name: &str,
        element_type: impl Into<ElementType>,
        shape: impl IntoIterator<Item: Into<Dimension>>,
    ) -> Value {
        self.input_on(self.device, name, element_type, shape)
    }

    /// An [`input`](Self::input) on another device than the graph's.
    #[track_caller]
    pub fn input_on(
        &self,
        device: DeviceId,
        name: &str,
        element_type: impl Into<ElementType>,
        shape: impl IntoIterator<Item: Into<Dimension>>,
    ) -> Value {
        let shape = Some(shape.into_iter().map(Into::into).collect());
        let fact = Fact { element_type: element_type.into(), shape, device };
        self.source(Operation::Input(fact), Some(name), None)
    }

    /// A number that is fed at each run, such as a learning rate. A new value compiles nothing.
    #[track_caller]
    pub fn scalar(&self, name: &str, dtype: DType) -> Value {
        self.source(Operation::Scalar(self.number(dtype)), Some(name), None)
    }

    /// A tensor that each session keeps between runs, and that functions may update. It is on the
    /// device of `initial`.
    #[track_caller]
    pub fn parameter(&self, name: &str, initial: Tensor) -> Value {
        self.source(Operation::Parameter(Fact::of(&initial)), Some(name), Some(initial))
    }

    /// A tensor that never changes.
    #[track_caller]
    pub fn constant(&self, tensor: Tensor) -> Value {
        self.source(Operation::Constant(Fact::of(&tensor)), None, Some(tensor))
    }

    /// A number that never changes, and is written into the kernels that use it.
    #[track_caller]
    pub fn literal(&self, number: impl Into<Scalar>, dtype: DType) -> Value {
        self.literal_on(self.device, number.into(), dtype)
    }

    #[track_caller]
    fn literal_on(&self, device: DeviceId, number: Scalar, dtype: DType) -> Value {
        let literal = |number| Operation::Literal(number, Fact::fixed(dtype.into(), &[], device));
        match Number::new(number, dtype) {
            Ok(number) => self.source(literal(number), None, None),
            Err(reason) => self.refuse(literal(Number::Bool(false)), reason),
        }
    }

    fn number(&self, dtype: DType) -> Fact {
        Fact::fixed(dtype.into(), &[], self.device)
    }

    /// Puts `name/` before the names of the nodes that are built until the guard is dropped.
    pub fn scope(&self, name: &str) -> Scope {
        let outer = self.lock().scope.clone();
        self.enter(if outer.is_empty() { name.into() } else { format!("{outer}/{name}") }, None)
    }

    pub(crate) fn enter(&self, scope: String, location: Option<Location>) -> Scope {
        let mut state = self.lock();
        let scope = std::mem::replace(&mut state.scope, scope.into());
        let location = std::mem::replace(&mut state.location, location);
        Scope { graph: self.clone(), scope, location }
    }

    /// Names a set of outputs and updates, which [`Session::run`](crate::Session::run) computes.
    ///
    /// Every node of a run sees the parameters as they were at its start. A graph's functions
    /// share its parameters, so one can train and another evaluate.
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

    /// The names of the functions.
    pub fn functions(&self) -> Vec<String> {
        self.definition().functions.iter().map(|function| function.name.clone()).collect()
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

    /// A copy of the nodes, in the order of their making.
    pub fn nodes(&self) -> Vec<Node> {
        self.definition().nodes.clone()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // A node is added whole or not at all, so a panic leaves nothing half done.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adding a node while this is held copies the whole graph.
    pub(crate) fn definition(&self) -> Arc<Definition> {
        self.lock().definition.clone()
    }

    pub(crate) fn outdated(&self) -> Outdated {
        self.lock().outdated.clone()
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
    fn source(&self, operation: Operation, name: Option<&str>, tensor: Option<Tensor>) -> Value {
        let payload = tensor.map_or(Payload::None, |tensor| Payload::Tensor(Box::new(tensor)));
        let node = Node { label: name.map(Into::into), payload, ..Node::draft(operation) };
        Value { graph: self.clone(), id: self.insert(node, &[]).map(Into::into) }
    }

    #[track_caller]
    pub(crate) fn add(&self, operation: Operation, operands: &[&Value]) -> Value {
        let id = self.insert(Node::draft(operation), operands).map(Into::into);
        Value { graph: self.clone(), id }
    }

    #[track_caller]
    fn refuse(&self, operation: Operation, reason: String) -> Value {
        Value { graph: self.clone(), id: Err(self.flaw(Node::draft(operation), reason)) }
    }

    fn flaw(&self, mut node: Node, reason: String) -> Flaw {
        self.lock().place(&mut node);
        node.flaw(reason)
    }

    fn insert(&self, mut node: Node, operands: &[&Value]) -> Result<NodeId, Flaw> {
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

impl Default for Graph {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes)", self.definition().nodes.len())
    }
}

/// Ends a [scope](Graph::scope) when it is dropped.
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct Scope {
    graph: Graph,
    scope: Arc<str>,
    location: Option<Location>,
}

impl Drop for Scope {
    fn drop(&mut self) {
        let mut state = self.graph.lock();
        state.scope = self.scope.clone();
        state.location = self.location.take();
    }
}
