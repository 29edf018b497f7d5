//! The graph that a user builds: named, scoped nodes, whose shapes may have names in them.

mod arithmetic;
mod communicate;
pub(crate) mod definition;
mod fact;
pub(crate) mod hosting;
pub(crate) mod infer;
mod layers;
pub(crate) mod node;
pub(crate) mod operation;
pub(crate) mod outdated;
mod rearrange;
pub(crate) mod shapes;
mod sources;
mod value;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rankwise_devices::DeviceId;

pub use self::arithmetic::Operand;
pub use self::communicate::WORLD;
use self::definition::Definition;
pub use self::fact::Fact;
pub use self::hosting::EngineCall;
use self::node::Flaw;
pub use self::node::{Location, Node, NodeId, ValueId};
pub use self::operation::Collective;
use self::outdated::Outdated;
pub use self::value::{Update, Value};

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
///
/// A size in a shape is fixed, named or unknown, as in `shape![128, "batch", ..]`. Sizes that
/// aren't fixed may change from run to run, and a name must stand for the same size in all feeds.
/// An error that depends on the feeds' shapes is found before any node runs. Either kind of error
/// names the node and the line that built it.
///
/// A value has at most 12 axes, and no 8-bit floats or complex numbers. A node's name, with its
/// scopes, has at most 512 bytes and no `#`. A size's name has at most 64 bytes, and a graph at
/// most 4,096 functions.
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

    /// The names of the functions.
    pub fn functions(&self) -> Vec<String> {
        self.definition().functions.iter().map(|function| function.name.clone()).collect()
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

    fn flaw(&self, mut node: Node, reason: String) -> Flaw {
        self.lock().place(&mut node);
        node.flaw(reason)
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
