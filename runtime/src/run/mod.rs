//! Runs a graph's functions, and keeps its parameters.

mod builder;
mod cache;
mod checkpoint;
mod checks;
mod compare;
mod elastic;
mod execute;
mod feed;
#[cfg_attr(not(feature = "cuda"), path = "gpu/absent.rs")]
mod gpu;
mod host;
#[allow(unsafe_code)]
mod matmul;
#[allow(unsafe_code)]
mod memory;
mod observer;
mod parameters;
mod profile;
mod recording;
mod recovery;
mod regroup;
mod replicas;
mod resources;
mod scalars;
mod sharding;
mod stages;
mod store;
#[allow(unsafe_code)]
mod update;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use rankwise_collectives::ProcessGroup;
use rankwise_collectives::site::Caller;
use rankwise_devices::Tensor;

pub use self::builder::SessionBuilder;
use self::cache::Plans;
pub use self::elastic::Elastic;
pub use self::feed::Feed;
pub use self::observer::{Event, Observer, Seen, Step, Stop};
use self::profile::Profiler;
pub use self::profile::{Profile, ProfileEntry};
pub use self::recording::{Absence, Recording};
use self::recovery::Age;
use self::replicas::Replicas;
use self::resources::Resources;
pub(crate) use self::resources::in_turn;
use self::sharding::Sharding;
pub(crate) use self::store::Provided;
use self::store::Store;
use crate::graph::definition::Definition;
use crate::graph::outdated::Outdated;
use crate::plan::order::Order;
use crate::{Error, Node, NodeId, Outputs, Result, Summary};

/// A graph as it was when the session was made, with parameters, plans and memory of its own.
///
/// The lifetime is that of the groups and the observer, if it borrows them.
///
/// The graph keeps its parameters' first values, so a session that trains holds a second copy of
/// each.
///
/// # Plans
///
/// The first run of a function on new input shapes makes a *plan*. It computes equal nodes once,
/// drops what nothing reads, fuses up to 64 elementwise operations and reductions into each kernel,
/// and reuses the memory of dead temporaries. None of that changes a bit of the result. A view or a
/// matrix product between two operations keeps them in separate kernels. [`summary`](Self::summary)
/// describes the last plan.
///
/// # One model on all ranks
///
/// Every rank must build the same graph and run the same functions, but their shapes and observers
/// may differ.
///
/// Before a function with collectives first reads a parameter, the ranks compare its CRC-32. They
/// do so again after the parameter has been set, loaded, or overwritten by a function without
/// collectives. They also compare the scalars by which shared parameters are updated, such as a
/// learning rate, in each run in which one has changed. A steady step compares nothing. A
/// difference is [`Error::Diverged`] on every rank, and nothing has run. To make the ranks equal,
/// call [`broadcast_parameters`](Self::broadcast_parameters).
///
/// - If only some ranks replace a parameter, the others don't come to compare it, and the group
///   fails with a mismatch in `compare_parameters()`. A rank may try other weights by itself, if it
///   restores the shared ones before its next function with collectives.
/// - A parameter that is updated from a rank's own data, such as a running mean, is compared only
///   before its first update.
/// - A function without collectives that adjusts a whole weight, as clipping does, is not checked.
///   Run it on all ranks, with the same scalars.
pub struct Session<'a> {
    graph: Arc<Definition>,
    /// For each function that has been run.
    orders: Vec<Option<Arc<Order>>>,
    plans: Plans,
    store: Store,
    sharding: Sharding,
    replicas: Replicas,
    age: Age,
    outdated: Outdated,
    resources: Resources<'a>,
    optimize: bool,
    observer: Option<Box<dyn Observer + 'a>>,
    watched: BTreeSet<NodeId>,
    profiler: Option<Profiler>,
    steps: u64,
    summary: Summary,
}

/// Counts of what a session has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionStats {
    /// The runs that were started.
    pub steps: u64,
    /// The plans that were made.
    pub plans_made: u64,
    /// Those of them that are still kept.
    pub plans_kept: usize,
}

impl<'a> Session<'a> {
    /// Computes a function's outputs, and makes its updates.
    ///
    /// The first run on inputs of new shapes makes a plan. Later ones allocate no tensor memory,
    /// because they reuse outputs that the caller has dropped.
    ///
    /// # On a GPU
    /// It returns once the work is queued on the device's stream, which is the home of the outputs.
    /// The host waits only for a collective's result, an ONNX model, a value that goes to the CPU, a
    /// scalar fed from a GPU, and strided 4-bit elements. It also waits to check the indices of a
    /// `lookup` or `pick`, before the next collective or update or at the end of the run.
    ///
    /// Feeds, constants and parameters whose home is another stream make that stream wait for each
    /// run. To avoid that, build the graph's tensors on the host or on the session's own device.
    ///
    /// Results have the CPU's bits, except for matrix products, which cuBLAS sums in another order.
    /// It sums `f16` and `bf16` as `f32` and rounds once, and uses TF32 only if
    /// [allowed](SessionBuilder::allow_tf32). No side of a matrix may exceed 2³¹ - 1, and an operand
    /// with neither contiguous rows nor contiguous columns is copied first. Updates are not sharded.
    ///
    /// A fault of the GPU shows at the next wait, and ends this process's use of it. Kernels are
    /// loaded at their first call, so a plan's first run can fail between two updates. The session
    /// then refuses to run until its parameters have been loaded or set again.
    ///
    /// # Errors
    /// A wrong feed or shape is found before anything runs, and a run that fails changes no
    /// parameter, unless its [sharded updates](SessionBuilder::shard_updates) had begun: it is then
    /// [`Error::Unavailable`] to use them. If it has started a collective, and has updates or more
    /// collectives to come, it aborts its groups, so that the other ranks don't go on without this one.
    ///
    /// [`Error::Diverged`] if it has collectives, and the ranks were given different values of a
    /// parameter that it reads, or of a scalar by which it updates one.
    #[track_caller]
    pub fn run(&mut self, function: &str, feeds: &[(&str, Feed<'_>)]) -> Result<Outputs<Tensor>> {
        let _caller = Caller::here().enter();
        self.run_function(self.graph.function(function)?, feeds)
    }

    fn run_function(
        &mut self,
        function: usize,
        feeds: &[(&str, Feed<'_>)],
    ) -> Result<Outputs<Tensor>> {
        if self.steps == 0 {
            rankwise_settings::warn_of_unread(rankwise_collectives::warn);
        }
        let results = self.step(function, feeds, Provided::default())?;
        let function = &self.graph.functions[function];
        let tensors = function.outputs.iter().filter_map(|value| results.get(value).cloned());
        Ok(Outputs::new(function.output_names.clone(), tensors.collect()))
    }

    /// Plans a function for inputs of these shapes, and gives the shapes of its outputs.
    ///
    /// Nothing runs. Every shape is `None` if an engine can't tell one of its own beforehand.
    pub fn prepare(
        &mut self,
        function: &str,
        shapes: &[(&str, &[usize])],
    ) -> Result<Outputs<Option<Vec<usize>>>> {
        let index = self.graph.function(function)?;
        let plan = self.first_plan(index, shapes)?;
        let (flow, function) = (plan.flow(), &self.graph.functions[index]);
        self.summary = plan.summary();
        let shape = |output| {
            let place = flow.results.binary_search_by_key(output, |&(value, _)| value).ok();
            let (_, item) = flow.results[place.filter(|_| flow.resume.is_none())?];
            Some(flow.items[item].shape().to_vec())
        };
        Ok(Outputs::new(
            function.output_names.clone(),
            function.outputs.iter().map(shape).collect(),
        ))
    }

    /// What the last [run](Self::run) or [prepared](Self::prepare) plan consisted of.
    pub fn summary(&self) -> Summary {
        self.summary
    }

    /// The whole graph. A node's id is its place here.
    pub fn nodes(&self) -> &[Node] {
        &self.graph.nodes
    }

    /// The groups that it was given, in no order.
    pub fn groups(&self) -> Vec<&ProcessGroup> {
        self.resources.groups().collect()
    }

    /// Counts of runs and plans.
    pub fn stats(&self) -> SessionStats {
        SessionStats {
            steps: self.steps,
            plans_made: self.plans.made,
            plans_kept: self.plans.len(),
        }
    }

    /// Times every node from now on, starting from zero. Each run then waits for its GPUs.
    pub fn start_profile(&mut self) {
        self.profiler = Some(Profiler::default());
    }

    /// Ends the timing, and gives what it found.
    pub fn finish_profile(&mut self) -> Profile {
        self.profiler.take().unwrap_or_default().report(&self.graph)
    }

    /// Changes the observer, or with `None` removes it. Nothing is watched any more.
    pub fn set_observer(&mut self, observer: Option<Box<dyn Observer + 'a>>) {
        self.observer = observer;
        self.watched.clear();
    }

    fn order(&mut self, function: usize) -> Arc<Order> {
        let new = || {
            Arc::new(Order::with_updates(
                &self.graph,
                &self.graph.functions[function],
                self.sharding.updates(function).to_vec(),
            ))
        };
        self.orders[function].get_or_insert_with(new).clone()
    }

    /// Tells the observer, if there is one, of the start or the end of a run.
    fn announce(
        &mut self,
        function: usize,
        order: &Order,
        tell: impl FnOnce(&mut dyn Observer, &mut Step<'_>) -> Result<(), Stop>,
    ) -> Result<()> {
        let Some(observer) = &mut self.observer else { return Ok(()) };
        let mut step = Step {
            number: self.steps,
            function: &self.graph.functions[function],
            graph: &self.graph,
            order: &order.nodes,
            held: &self.store.held,
            watched: &mut self.watched,
        };
        tell(&mut **observer, &mut step).map_err(Error::Stopped)
    }
}

impl fmt::Debug for Session<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({} nodes, {:?})", self.graph.nodes.len(), self.stats())
    }
}
