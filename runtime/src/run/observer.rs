//! The one hook through which a debugger, a tracer or a test watches a session.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use rankwise_devices::{DType, Tensor, TensorRef};
use rankwise_jit::Scalar;

use super::Feed;
use super::feed::number;
use super::memory::Memory;
use super::resources::Resources;
use crate::graph::definition::{Definition, Function};
use crate::plan::item::{Action, Flow, ItemId};
use crate::plan::{Plan, kernel, origins};
use crate::{Error, Fault, Node, NodeId, Result, ValueId};

/// An observer's reason to end a run. The caller gets it as [`Error::Stopped`].
pub type Stop = Box<dyn std::error::Error + Send + Sync>;

/// Watches the runs of a session, on the thread that makes them.
///
/// Any method may block, which pauses the run; collectives that have started go on. An error ends
/// the run. Kernels are fused as they are without an observer, and give the same bits, but nothing
/// is overwritten in place: each node's inputs can be seen after it has run, and parameters change
/// only after the last node.
///
/// A value inside a fusion is not in memory. To see it, split the fusion with [`Step::watch`],
/// compute it again with [`Event::replay`], or keep a [`Recording`](crate::Recording).
///
/// A sharded update is the event of its all-reduce. Its first input is this rank's own gradient,
/// and its outputs are the new weight and this rank's shard of each new state.
pub trait Observer: Send {
    /// A run starts. This is the time to read the graph, and to choose what to [watch](Step::watch).
    fn step_started(&mut self, _step: &mut Step<'_>) -> Result<(), Stop> {
        Ok(())
    }

    /// A node, or a fusion of nodes, is about to run. The event has no outputs yet.
    fn before(&mut self, _event: &Event<'_>) -> Result<(), Stop> {
        Ok(())
    }

    /// It has run. For a collective this comes when it is waited for, after other nodes.
    fn after(&mut self, _event: &Event<'_>) -> Result<(), Stop> {
        Ok(())
    }

    /// The run has ended, with `error` if it failed. Otherwise the parameters have been updated,
    /// which an error from here doesn't undo. One from here takes the place of a node's.
    fn step_ended(&mut self, _step: &mut Step<'_>, _error: Option<&Error>) -> Result<(), Stop> {
        Ok(())
    }

    /// A [sharded update](crate::SessionBuilder::shard_updates) is one event, whose nodes can't be
    /// seen. If any rank's observer says no, all ranks run the graph as written from then on.
    fn allows_sharding(&self) -> bool {
        true
    }

    /// Whether to spare it the [passive](Event::is_passive) events, and `before` for all but
    /// collectives. That saves some microseconds a step.
    fn is_brief(&self) -> bool {
        false
    }
}

macro_rules! forward {
    ($($pointer:ty),*) => {$(
        impl<T: Observer + ?Sized> Observer for $pointer {
            fn step_started(&mut self, step: &mut Step<'_>) -> Result<(), Stop> {
                (**self).step_started(step)
            }

            fn before(&mut self, event: &Event<'_>) -> Result<(), Stop> {
                (**self).before(event)
            }

            fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
                (**self).after(event)
            }

            fn step_ended(&mut self, step: &mut Step<'_>, error: Option<&Error>) -> Result<(), Stop> {
                (**self).step_ended(step, error)
            }

            fn allows_sharding(&self) -> bool {
                (**self).allows_sharding()
            }

            fn is_brief(&self) -> bool {
                (**self).is_brief()
            }
        }
    )*};
}

forward!(&mut T, Box<T>);

/// One run of one function.
pub struct Step<'a> {
    pub(super) number: u64,
    pub(super) function: &'a Function,
    pub(super) graph: &'a Definition,
    pub(super) order: &'a [NodeId],
    pub(super) held: &'a HashMap<NodeId, Tensor>,
    pub(super) watched: &'a mut BTreeSet<NodeId>,
}

impl<'a> Step<'a> {
    /// How many runs the session has started, this one included.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The function's name.
    pub fn function(&self) -> &'a str {
        &self.function.name
    }

    /// The whole graph, which is the same in every step. A node's id is its place here.
    pub fn nodes(&self) -> &'a [Node] {
        &self.graph.nodes
    }

    /// The function's nodes in their order before fusion, without inputs, parameters and constants.
    pub fn order(&self) -> &'a [NodeId] {
        self.order
    }

    /// The parameters that the function updates, each with its new value.
    pub fn updates(&self) -> &'a [(NodeId, ValueId)] {
        &self.function.updates
    }

    /// The present value of a parameter or a constant.
    pub fn tensor(&self, node: NodeId) -> Option<TensorRef<'a>> {
        self.held.get(&node).map(Tensor::as_ref)
    }

    /// From now on, gives this node's value an event even if it lies inside a fusion. That fusion
    /// is split after the node, and no other changes.
    pub fn watch(&mut self, node: NodeId) {
        self.watched.insert(node);
    }

    /// Lets a node be fused again.
    pub fn unwatch(&mut self, node: NodeId) {
        self.watched.remove(&node);
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Step({} of {})", self.number, self.function())
    }
}

/// A tensor that a node reads or writes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Seen<'a> {
    /// The graph's values that it is: several if they are equal, and none for a temporary.
    pub values: &'a [ValueId],
    /// Its elements, under any strides. They may be on any device.
    pub tensor: TensorRef<'a>,
    /// A number that a tensor shares with its views, and with nothing else in the same plan.
    pub memory: usize,
    /// The node for which that memory was filled.
    pub maker: NodeId,
}

impl<'a> Seen<'a> {
    #[inline(always)]
    pub(super) fn new(flow: &'a Flow, id: ItemId, tensor: TensorRef<'a>) -> Self {
        let memory = flow.storage(id);
        Self { values: &flow.items[id].values, tensor, memory, maker: flow.items[memory].origin }
    }
}

/// One node, or one kernel of fused nodes, as it runs.
///
/// Inputs, parameters and constants come first, and a view comes right after what it is a view of.
pub struct Event<'a> {
    pub(super) context: Context<'a>,
    pub(super) members: &'a [ItemId],
    pub(super) reads: &'a [ItemId],
    pub(super) memory: &'a Memory<'a>,
    /// Filled when it is first asked for, which for most events is never.
    pub(super) inputs: OnceCell<Vec<Seen<'a>>>,
    pub(super) outputs: Vec<Seen<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub graph: &'a Definition,
    pub flow: &'a Flow,
    pub plan: &'a Arc<Plan>,
    pub feeds: &'a [Feed<'a>],
    pub resources: &'a Resources<'a>,
}

impl<'a> Event<'a> {
    /// The node, or the last node of the fusion.
    pub fn node(&self) -> &'a Node {
        let Context { graph, flow, .. } = self.context;
        graph.node(flow.items[self.members[self.members.len() - 1]].origin)
    }

    /// Every node that it computes, in the graph's order.
    pub fn nodes(&self) -> Vec<&'a Node> {
        let items = self.members.iter().map(|&member| &self.context.flow.items[member]);
        let ids = items.flat_map(|it| it.values.iter().map(|value| value.node).chain([it.origin]));
        BTreeSet::from_iter(ids).into_iter().map(|id| self.context.graph.node(id)).collect()
    }

    /// The whole graph, as in [`Step::nodes`].
    pub fn graph(&self) -> &'a [Node] {
        &self.context.graph.nodes
    }

    /// Whether it only shows an input, a parameter, a constant or a view, and computes nothing.
    pub fn is_passive(&self) -> bool {
        matches!(self.context.flow.items[self.members[0]].action, Action::Source(_) | Action::View)
    }

    /// Whether several operations run as one kernel.
    pub fn is_fused(&self) -> bool {
        self.members.len() > 1
    }

    /// The tensors that it reads.
    pub fn inputs(&self) -> &[Seen<'a>] {
        self.inputs.get_or_init(|| {
            let mut inputs = Vec::with_capacity(self.reads.len());
            for &id in self.reads {
                // One that can't be read fails the node itself.
                if let Ok(tensor) = self.memory.read(id) {
                    inputs.push(Seen::new(self.context.flow, id, tensor));
                }
            }
            inputs
        })
    }

    /// The scalars and literals that it reads.
    pub fn numbers(&self) -> Vec<(&'a Node, Scalar)> {
        let Context { graph, flow, feeds, .. } = self.context;
        let operands = self.members.iter().flat_map(|&member| &flow.items[member].inputs);
        let numbers = BTreeSet::from_iter(operands).into_iter().filter_map(|&id| {
            let Action::Number(argument) = &flow.items[id].action else { return None };
            Some((graph.node(flow.items[id].origin), number(argument, feeds)))
        });
        numbers.collect()
    }

    /// The tensors that it wrote.
    pub fn outputs(&self) -> &[Seen<'a>] {
        &self.outputs
    }

    /// Computes a fusion again, one operation at a time in memory of its own, and shows `visit`
    /// each with its inputs and output. The run is not affected. Any other event shows itself.
    pub fn replay(&self, mut visit: impl FnMut(&Event<'_>)) -> Result<()> {
        if !self.is_fused() {
            visit(self);
            return Ok(());
        }
        let mut computed = HashMap::new();
        for member in self.members {
            let node = self.context.graph.node(self.context.flow.items[*member].origin);
            let output = self.replay_one(member, &computed, &mut visit);
            computed.insert(*member, output.map_err(|fault| node.error(fault))?);
        }
        Ok(())
    }

    /// Whether a NaN that this fusion makes can decide a finite output, as through a comparison.
    /// With `or_infinity`, also whether an infinity can, as a divisor does. This reads no tensor.
    pub fn can_absorb(&self, or_infinity: bool) -> bool {
        self.is_fused() && origins::can_absorb(self.context.flow, self.members, or_infinity)
    }

    /// The nodes of a kernel that made an element infinite from finite operands, or a NaN from
    /// operands that were none, each with whether it was a NaN. The earliest comes first.
    ///
    /// An element counts if an output depends on it, even a finite one. It doesn't if a `select` or
    /// a clamp passes it over. This runs one more kernel, and another for each node that it finds.
    pub fn non_finite_makers(&self) -> Result<Vec<(&'a Node, bool)>> {
        self.find_makers().map_err(|fault| self.node().error(fault))
    }

    fn find_makers(&self) -> Result<Vec<(&'a Node, bool)>, Fault> {
        let Context { graph, flow, feeds, resources, .. } = self.context;
        let first = &flow.items[self.members[0]];
        let is_empty = |input: &Seen<'_>| input.tensor.layout().is_empty();
        if !matches!(first.action, Action::Compute(_)) || self.inputs().iter().any(is_empty) {
            return Ok(Vec::new());
        }
        let outputs = self.outputs.iter().map(|output| output.memory);
        let Some((call, program)) = origins::marks(flow, self.members, outputs, &resources.jit)?
        else {
            return Ok(Vec::new());
        };
        let tensors =
            Vec::from_iter(call.inputs.iter().filter_map(|id| Some(self.input(id)?.tensor)));
        let shapes = program.output_shapes(&Vec::from_iter(tensors.iter().map(|it| it.shape())))?;
        let device = resources.device(first.device);
        let marks = shapes.iter().map(|shape| Tensor::for_overwrite(device, DType::I32, shape));
        let mut marks = marks.collect::<Result<Vec<_>, _>>()?;
        let (mut found, mut limit) = (Vec::new(), i32::MAX);
        loop {
            let numbers = call.scalars.iter().map(|it| number(it, feeds)).chain([limit.into()]);
            let outputs = marks.iter_mut().map(Tensor::as_mut);
            let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
            call.kernel.run(&tensors, &Vec::from_iter(numbers), &mut outputs)?;
            drop(outputs);
            limit = 0;
            for marks in &marks {
                limit = marks.to_vec::<i32>()?.into_iter().fold(limit, i32::max);
            }
            if limit == 0 {
                return Ok(found);
            }
            let (place, is_nan) = origins::read_mark(limit);
            found.insert(0, (graph.node(flow.items[self.members[place]].origin), is_nan));
        }
    }

    fn input(&self, id: &ItemId) -> Option<Seen<'a>> {
        self.reads.iter().zip(self.inputs()).find(|it| it.0 == id).map(|it| *it.1)
    }

    fn replay_one(
        &self,
        member: &ItemId,
        computed: &HashMap<ItemId, Tensor>,
        visit: &mut dyn FnMut(&Event<'_>),
    ) -> Result<Tensor, Fault> {
        let context @ Context { flow, feeds, resources, .. } = self.context;
        let (item, members) = (&flow.items[*member], std::slice::from_ref(member));
        let call = kernel::compile(flow, members, &[(*member, None)], &resources.jit)?;
        let seen = |id: &ItemId| match computed.get(id) {
            Some(tensor) => Some(Seen::new(flow, *id, tensor.as_ref())),
            None => self.input(id),
        };
        let inputs = Vec::from_iter(call.inputs.iter().filter_map(seen));
        let tensors = Vec::from_iter(inputs.iter().map(|input| input.tensor));
        let scalars = Vec::from_iter(call.scalars.iter().map(|it| number(it, feeds)));
        let device = resources.device(item.device);
        let mut output = Tensor::for_overwrite(device, item.element_type, item.shape())?;
        call.kernel.run(&tensors, &scalars, &mut [output.as_mut()?])?;
        let outputs = vec![Seen::new(flow, *member, output.as_ref())];
        let (memory, inputs) = (self.memory, inputs.into());
        visit(&Event { context, memory, members, reads: &call.inputs, inputs, outputs });
        Ok(output)
    }
}

impl fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({}: {:?} -> {:?})", self.node().name(), self.inputs(), self.outputs)
    }
}
