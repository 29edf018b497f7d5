//! What a session runs on: devices, groups, the JIT, and the engines that it has made.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rankwise_collectives::ProcessGroup;
use rankwise_devices::{Device, DeviceId, Stream, TensorMut, TensorRef};
use rankwise_jit::Jit;

use super::gpu::Gpu;
use crate::engine::{Context, Engine, Needs, Output};
use crate::graph::definition::Definition;
use crate::plan::{Plan, Surroundings};
use crate::{Error, Fault, Node, NodeId, Result};

pub type Group<'a> = Box<dyn Borrow<ProcessGroup> + Send + 'a>;

pub struct Resources<'a> {
    pub jit: Jit,
    groups: HashMap<String, Group<'a>>,
    // Dropped in this order, as each may use the next.
    contexts: HashMap<NodeId, Prepared>,
    /// By the model's address, which the graph keeps alive.
    engines: HashMap<(usize, DeviceId), Arc<dyn Engine>>,
    pub gpus: HashMap<DeviceId, Gpu>,
    devices: HashMap<DeviceId, Device>,
}

struct Prepared {
    context: Box<dyn Context>,
    /// The input shapes that it was last prepared for.
    shapes: Option<Vec<Vec<usize>>>,
}

impl<'a> Resources<'a> {
    pub fn new(
        jit: Jit,
        groups: HashMap<String, Group<'a>>,
        devices: HashMap<DeviceId, Device>,
        allow_tf32: bool,
    ) -> Result<Self> {
        let gpus = devices.values().filter(|device| device.id() != DeviceId::Cpu);
        let gpus = gpus.map(|device| Ok((device.id(), Gpu::new(device, allow_tf32)?)));
        let gpus = gpus.collect::<Result<_>>()?;
        Ok(Self { jit, groups, contexts: HashMap::new(), engines: HashMap::new(), gpus, devices })
    }

    pub fn gpu_streams(&self) -> Vec<Stream> {
        self.gpus.keys().map(|id| self.devices[id].stream().clone()).collect()
    }

    /// Loads the libraries and kernels that a plan needs on GPUs.
    pub fn equip(&mut self, graph: &Definition, plan: &Plan) -> Result<()> {
        plan.flow().items.iter().try_for_each(|item| {
            let Some(gpu) = self.gpus.get_mut(&item.device) else { return Ok(()) };
            gpu.prepare(&self.jit, &item.action).map_err(|it| graph.node(item.origin).error(it))
        })
    }

    /// The session has opened every device that its graph names.
    pub fn device(&self, id: DeviceId) -> &Device {
        &self.devices[&id]
    }

    pub fn group(&self, name: &str) -> Result<&ProcessGroup, Fault> {
        let group = self.groups.get(name).map(|group| (**group).borrow());
        group.ok_or_else(|| format!("the session was given no group named {name:?}").into())
    }

    /// [`group`](Self::group), for a name that is a call's argument.
    pub fn given_group(&self, name: &str) -> Result<&ProcessGroup> {
        self.group(name).map_err(|fault| Error::Argument(fault.to_string()))
    }

    pub fn replace_group(&mut self, name: &str, group: Group<'a>) -> Result<()> {
        self.given_group(name)?;
        self.groups.insert(name.into(), group);
        Ok(())
    }

    pub fn named_groups(&self) -> impl Iterator<Item = (&str, &ProcessGroup)> {
        self.groups.iter().map(|(name, group)| (name.as_str(), (**group).borrow()))
    }

    pub fn groups(&self) -> impl Iterator<Item = &ProcessGroup> {
        self.groups.values().map(|group| (**group).borrow())
    }

    fn context(&mut self, node: &Node) -> Result<&mut Prepared, Fault> {
        let slot = match self.contexts.entry(node.id) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(slot) => slot,
        };
        let model = node.model().ok_or_else(|| "it has no model".to_owned())?;
        let device = node.outputs[0].device;
        let engine = match self.engines.entry((Arc::as_ptr(model).addr(), device)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(model.engine(&self.devices[&device])?),
        };
        Ok(slot.insert(Prepared { context: engine.clone().context()?, shapes: None }))
    }

    /// Runs an engine node in its turn on its device's stream.
    pub fn run_engine(
        &mut self,
        node: &Node,
        inputs: &[TensorRef<'_>],
        outputs: &mut [Output<'_>],
        workspace: Option<TensorMut<'_>>,
    ) -> Result<(), Fault> {
        let shapes = inputs.iter().map(TensorRef::shape);
        // A plan for other shapes may have been made or run since this one was.
        if !self.context(node)?.shapes.as_ref().is_some_and(|last| last.iter().eq(shapes.clone())) {
            self.prepare(node, &Vec::from_iter(shapes))?;
        }
        let stream = self.device(node.outputs[0].device).stream().clone();
        let context = &mut self.context(node)?.context;
        Ok(in_turn(&stream, || context.run(inputs, outputs, workspace, &stream))??)
    }
}

/// Runs an engine's code, and catches its panics. A GPU's earlier work is not waited for, since
/// the engine queues its own behind that.
pub fn in_turn<T>(stream: &Stream, task: impl FnOnce() -> T) -> rankwise_devices::Result<T> {
    match stream.device() {
        DeviceId::Cpu => stream.run(task),
        _ => Device::cpu().stream().run(task),
    }
}

impl Surroundings for Resources<'_> {
    fn jit(&self) -> &Jit {
        &self.jit
    }

    fn membership(&self, group: &str) -> Result<(usize, usize), Fault> {
        self.group(group).map(|group| (group.rank(), group.size()))
    }

    fn prepare(&mut self, engine: &Node, shapes: &[&[usize]]) -> Result<Needs, Fault> {
        let prepared = self.context(engine)?;
        prepared.shapes = None;
        let needs = prepared.context.prepare(shapes)?;
        prepared.shapes = Some(shapes.iter().map(|shape| shape.to_vec()).collect());
        Ok(needs)
    }
}
