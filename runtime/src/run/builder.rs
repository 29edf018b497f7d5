//! How a session is set up.

use std::borrow::Borrow;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use rankwise_collectives::ProcessGroup;
use rankwise_devices::{Device, DeviceId};
use rankwise_jit::Jit;

use super::cache::Plans;
use super::replicas::Replicas;
use super::resources::{Group, Resources};
use super::sharding::Sharding;
use super::store::Store;
use super::{Observer, Session};
use crate::graph::definition::Definition;
use crate::graph::outdated::Outdated;
use crate::plan::split::{Split, split};
use crate::{Error, Graph, Node, NodeId, Result, WORLD, optimizer};

impl<'a> Session<'a> {
    /// A session with the default settings, and no group.
    pub fn new(graph: &Graph) -> Result<Self> {
        Self::builder(graph).build()
    }

    /// Starts the settings of a session.
    pub fn builder(graph: &Graph) -> SessionBuilder<'a> {
        SessionBuilder::new(graph)
    }
}

/// The settings of a [`Session`].
#[must_use = "the session is made by `build`"]
pub struct SessionBuilder<'a> {
    graph: Arc<Definition>,
    outdated: Outdated,
    may_differ: BTreeMap<String, BTreeSet<NodeId>>,
    devices: HashMap<DeviceId, Device>,
    groups: HashMap<String, Group<'a>>,
    jit: Option<Jit>,
    observer: Option<Box<dyn Observer + 'a>>,
    optimize: bool,
    shard_updates: bool,
    allow_tf32: bool,
    max_plans: usize,
}

impl<'a> SessionBuilder<'a> {
    pub(super) fn new(graph: &Graph) -> Self {
        Self {
            graph: graph.definition(),
            outdated: graph.outdated(),
            may_differ: BTreeMap::new(),
            devices: HashMap::new(),
            groups: HashMap::new(),
            jit: None,
            observer: None,
            optimize: true,
            shard_updates: false,
            allow_tf32: false,
            max_plans: 64,
        }
    }

    /// Uses this device, with its allocator and stream, for the nodes that are on its id.
    pub fn device(mut self, device: Device) -> Self {
        self.devices.insert(device.id(), device);
        self
    }

    /// Gives collectives their group: a `ProcessGroup`, a reference to one, or an `Arc`.
    pub fn world(self, group: impl Borrow<ProcessGroup> + Send + 'a) -> Self {
        self.group(WORLD, group)
    }

    /// Gives a group to the collectives that name it.
    pub fn group(mut self, name: &str, group: impl Borrow<ProcessGroup> + Send + 'a) -> Self {
        self.groups.insert(name.into(), Box::new(group));
        self
    }

    /// Lets the ranks of the group of this name differ in the parameters whose names `accepts` takes,
    /// and in those parameters' optimiser state, as where a model is split over the ranks.
    ///
    /// Any other difference is [`Error::Diverged`](crate::Error::Diverged). All ranks choose alike.
    pub fn may_differ(mut self, group: &str, accepts: impl Fn(&str) -> bool) -> Self {
        let is_named = |node: &&Node| {
            let name = node.name();
            accepts(&name) || optimizer::weight_of(&name).is_some_and(&accepts)
        };
        let named = self.graph.parameters().filter(is_named).map(Node::id);
        self.may_differ.entry(group.into()).or_default().extend(named);
        self
    }

    /// Makes kernels with this JIT, whose number of threads also serves matrix products. By
    /// default, all sessions share one that is set up from the environment.
    pub fn jit(self, jit: Jit) -> Self {
        Self { jit: Some(jit), ..self }
    }

    /// Lets `observer` watch every run.
    pub fn observer(self, observer: impl Observer + 'a) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }

    /// With `false`, nothing is merged, dropped, fused or reused. That helps to find a bug.
    pub fn optimize(self, optimize: bool) -> Self {
        Self { optimize, ..self }
    }

    /// Whether an all-reduce that only feeds an elementwise update runs as one operation with it, in
    /// which each rank updates a shard, and keeps only that shard of the state. The default is `false`.
    ///
    /// That saves time and memory, but a rank that dies takes its shard with it, and can leave the
    /// others' weights partly updated. The job then goes on from its last checkpoint.
    ///
    /// This changes the collectives, so all ranks must choose alike, and [`optimize`](Self::optimize)
    /// has no say in it.
    ///
    /// # Which updates are sharded
    ///
    /// Of the parameters that an update writes, the *weight* stays whole on all ranks, and the
    /// others are its *state*. The weight is the one that the function computes gradients from, or
    /// else the only one that is not named `optimizer/WEIGHT/NAME`. An update stays as it was
    /// written unless all of these hold, and [`Session::summary`] counts those that were sharded:
    ///
    /// - The whole graph is on the CPU, and the all-reduce is in the first group that has such an
    ///   update.
    /// - Only elementwise operations lead from the all-reduce to the new values. Concatenating
    ///   gradients into one all-reduce prevents that.
    /// - Nothing else in the function reads the reduced gradient or a new value, as clipping by the
    ///   global norm does.
    /// - No function of the graph reads or assigns the state, apart from such updates.
    /// - Other operands are single elements or have the weight's shape, and come from parameters,
    ///   constants, scalars or reductions over the group.
    ///
    /// Each run starts with an all-reduce of 8 bytes, which checks that all ranks would make the
    /// same update. If they differ where [that is allowed](Self::may_differ), they log a warning
    /// and run the graph as written from then on.
    ///
    /// To read or save sharded state, first call [`Session::gather_state`] on every rank, or use
    /// [`Session::save_checkpoint`].
    pub fn shard_updates(self, shard_updates: bool) -> Self {
        Self { shard_updates, ..self }
    }

    /// Lets a GPU round the operands of `f32` products to 10 bits of fraction, which its tensor cores
    /// multiply several times as fast. The default is `false`.
    pub fn allow_tf32(self, allow_tf32: bool) -> Self {
        Self { allow_tf32, ..self }
    }

    /// How many plans to keep: one for each function and set of input shapes. The default is 64.
    pub fn max_plans(self, max_plans: usize) -> Self {
        Self { max_plans, ..self }
    }

    /// A session for an elastic job, with the halves of `function`.
    pub(super) fn build_split(mut self, function: &str) -> Result<(Session<'a>, Split)> {
        let refuse = |reason: &str| Err(Error::Argument(reason.into()));
        if self.shard_updates {
            return refuse(
                "a rank that died would take its shard of the optimiser's state with it; remove shard_updates(true), so that every rank of an elastic job has all of it",
            );
        } else if !(self.groups.is_empty() && self.may_differ.is_empty()) {
            return refuse(
                "an elastic job forms its own groups, whose ranks all hold one model; give the session no group and no may_differ, and use Elastic::start_in for a group that has formed",
            );
        }
        let split = split(Arc::make_mut(&mut self.graph), function)?;
        Ok((self.build()?, split))
    }

    /// Opens the graph's devices, and takes its parameters' first values.
    pub fn build(self) -> Result<Session<'a>> {
        let Self {
            graph,
            mut devices,
            groups,
            jit,
            observer,
            optimize,
            shard_updates,
            max_plans,
            ..
        } = self;
        for node in &graph.nodes {
            if let Entry::Vacant(slot) = devices.entry(node.outputs[0].device) {
                let device = Device::open(*slot.key()).map_err(|error| node.error(error))?;
                slot.insert(device);
            }
        }
        let resources =
            Resources::new(jit.map_or_else(shared_jit, Ok)?, groups, devices, self.allow_tf32)?;
        let sharding = Sharding::new(&graph, &resources, shard_updates);
        Ok(Session {
            store: Store::new(&graph, &resources, &sharding)?,
            sharding,
            replicas: Replicas::new(&graph, &resources, self.may_differ)?,
            age: Default::default(),
            outdated: self.outdated,
            orders: vec![None; graph.functions.len()],
            plans: Plans::new(max_plans),
            graph,
            resources,
            optimize,
            observer,
            watched: Default::default(),
            profiler: None,
            steps: 0,
            summary: Default::default(),
        })
    }
}

fn shared_jit() -> Result<Jit> {
    static SHARED: Mutex<Option<Jit>> = Mutex::new(None);
    match &mut *SHARED.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(jit) => Ok(jit.clone()),
        none => Ok(none.insert(Jit::from_env()?).clone()),
    }
}

impl fmt::Debug for SessionBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SessionBuilder({} nodes)", self.graph.nodes.len())
    }
}
