//! The values of one run, kept after the run has reused their memory.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use rankwise_devices::{Device, DeviceId, Tensor};
use rankwise_jit::{Jit, Scalar};

use super::feed::number;
use super::observer::Context;
use super::{Event, Feed, Step};
use crate::plan::item::{Action, Flow, ItemId, Source};
use crate::plan::{Plan, kernel};
use crate::{Fault, NodeId, Result, ValueId};

/// Lets an observer look at any value of a run afterwards, and from any thread.
///
/// It copies what nodes put into memory. A view costs nothing, and a value inside a fusion is
/// computed again when it is asked for.
#[derive(Clone, Default)]
pub struct Recording {
    /// What more may be copied.
    room: usize,
    held: HashMap<NodeId, Tensor>,
    /// An engine's outputs of unknown shape.
    dynamic: HashMap<ValueId, Tensor>,
    stages: Vec<Stage>,
}

/// What one plan has computed so far.
#[derive(Clone)]
struct Stage {
    plan: Arc<Plan>,
    jit: Jit,
    numbers: Vec<Feed<'static>>,
    devices: HashMap<DeviceId, Device>,
    stored: HashMap<ItemId, Tensor>,
    /// The members of fusions that have run, and were never in memory.
    fused: BTreeSet<ItemId>,
}

impl Recording {
    /// Starts with the present parameters and constants. It shares their memory until the session
    /// updates them. Of all else it copies up to `limit` bytes.
    pub fn new(step: &Step<'_>, limit: usize) -> Self {
        Self { room: limit, held: step.held.clone(), ..Self::default() }
    }

    /// Adds what [`Observer::after`](super::Observer::after) is shown. A tensor that is over the
    /// limit, or that the device has no memory for, is left out.
    pub fn record(&mut self, event: &Event<'_>) {
        let Context { flow, plan, resources, .. } = event.context;
        if !self.stages.last().is_some_and(|stage| Arc::ptr_eq(&stage.plan, plan)) {
            self.stages.push(Stage::new(event.context));
        }
        let Some(stage) = self.stages.last_mut() else { return };
        let is_output = |id: &ItemId| event.outputs.iter().any(|output| output.memory == *id);
        if event.is_fused() {
            stage.fused.extend(event.members.iter().filter(|member| !is_output(member)));
        }
        if matches!(
            flow.items[event.members[0]].action,
            Action::View | Action::Source(Source::Held(_))
        ) {
            return;
        }
        for output in &event.outputs {
            let tensor = output.tensor;
            let bytes = tensor.element_type().bytes(tensor.layout().len());
            let Some(room) = bytes.and_then(|bytes| self.room.checked_sub(bytes)) else { continue };
            let Ok(copy) = tensor.to_tensor(resources.device(tensor.device())) else { continue };
            self.room = room;
            if output.memory < flow.items.len() {
                stage.stored.insert(output.memory, copy);
            } else {
                self.dynamic.extend(output.values.iter().map(|value| (*value, copy.clone())));
            }
        }
    }

    /// A value, unless the run has not computed it, or it was left out.
    ///
    /// # Errors
    /// If it lies inside a fusion, and computing it again fails.
    pub fn value(&self, value: ValueId) -> Result<Option<Tensor>, Fault> {
        if let Some(tensor) = self.held.get(&value.node).or_else(|| self.dynamic.get(&value)) {
            return Ok(Some(tensor.clone()));
        }
        // A later plan may have the value too, but only as a source.
        let found = self.stages.iter().find_map(|stage| {
            let mut items = stage.plan.flow().items.iter();
            Some((stage, items.position(|item| item.values.contains(&value))?))
        });
        found.map_or(Ok(None), |(stage, id)| self.item(stage, id))
    }

    /// This recurses no deeper than one fusion, since what a fusion reads is in memory.
    fn item(&self, stage: &Stage, id: ItemId) -> Result<Option<Tensor>, Fault> {
        let flow = stage.plan.flow();
        let item = &flow.items[id];
        match item.action {
            _ if stage.stored.contains_key(&id) => Ok(stage.stored.get(&id).cloned()),
            Action::Source(Source::Held(node)) => self.value(node.into()),
            Action::Source(Source::Carried(value)) => {
                let is_earlier = !Arc::ptr_eq(&self.stages[0].plan, &stage.plan);
                if is_earlier { self.value(value) } else { Ok(None) }
            }
            Action::View => {
                let Some(whole) = self.item(stage, item.inputs[0])? else { return Ok(None) };
                let whole = whole.with_element_type(item.element_type)?;
                let offset = whole.layout().offset() + item.layout.offset();
                Ok(Some(whole.with_layout(item.layout.with_offset(offset)?)?))
            }
            Action::Number(argument) => {
                let program = rankwise_jit::Program::builder()
                    .output(rankwise_jit::Expr::scalar(0, item.dtype()))
                    .build()?;
                let mut output = Tensor::for_overwrite(&Device::cpu(), item.element_type, &[])?;
                let scalars = [number(&argument, &stage.numbers)];
                stage.jit.kernel(&program)?.run(&[], &scalars, &mut [output.as_mut()?])?;
                Ok(Some(output))
            }
            Action::Compute(_) if stage.fused.contains(&id) => self.compute(stage, flow, id),
            _ => Ok(None),
        }
    }

    /// Runs the part of a fusion that `id` needs.
    fn compute(&self, stage: &Stage, flow: &Flow, id: ItemId) -> Result<Option<Tensor>, Fault> {
        let (mut members, mut open) = (BTreeSet::new(), vec![id]);
        while let Some(member) = open.pop() {
            if members.insert(member) {
                open.extend(flow.items[member].inputs.iter().filter(|it| stage.fused.contains(it)));
            }
        }
        // One operation at a time: a part need not have one shape, as a kernel must.
        let mut computed: HashMap<ItemId, Tensor> = HashMap::new();
        for member in members {
            let item = &flow.items[member];
            let call = kernel::compile(flow, &[member], &[(member, None)], &stage.jit)?;
            let mut inputs = Vec::new();
            for input in &call.inputs {
                let known = computed.get(input).cloned();
                match known.map_or_else(|| self.item(stage, *input), |it| Ok(Some(it)))? {
                    Some(tensor) => inputs.push(tensor),
                    None => return Ok(None),
                }
            }
            let inputs = Vec::from_iter(inputs.iter().map(Tensor::as_ref));
            let scalars = Vec::from_iter(call.scalars.iter().map(|it| number(it, &stage.numbers)));
            let device = &stage.devices[&item.device];
            let mut output = Tensor::for_overwrite(device, item.element_type, item.shape())?;
            call.kernel.run(&inputs, &scalars, &mut [output.as_mut()?])?;
            computed.insert(member, output);
        }
        Ok(computed.remove(&id))
    }
}

impl Stage {
    fn new(Context { flow, plan, feeds, resources, .. }: Context<'_>) -> Self {
        let number = |feed: &Feed<'_>| match *feed {
            Feed::Number(number) => Feed::Number(number),
            Feed::Tensor(_) => Feed::Number(Scalar::Bool(false)),
        };
        let devices = BTreeSet::from_iter(flow.items.iter().map(|item| item.device));
        Self {
            plan: plan.clone(),
            jit: resources.jit.clone(),
            numbers: feeds.iter().map(number).collect(),
            devices: devices.into_iter().map(|id| (id, resources.device(id).clone())).collect(),
            stored: HashMap::new(),
            fused: BTreeSet::new(),
        }
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let copies: usize = self.stages.iter().map(|stage| stage.stored.len()).sum();
        write!(f, "Recording({} tensors)", copies + self.dynamic.len())
    }
}
