//! The values of one run, kept after the run has reused their memory.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use rankwise_devices::{Device, DeviceId, Tensor};
use rankwise_jit::{Expr, Jit, Program, Scalar};

use super::execute::perform;
use super::feed::number;
use super::observer::Context;
use super::{Event, Feed, Step};
use crate::plan::item::{Action, Item, ItemId, Source};
use crate::plan::{Plan, kernel};
use crate::{Fault, NodeId, Result, ValueId};

/// Lets an observer look at any value of a run afterwards, and from any thread.
///
/// It copies what nodes put into memory. A view costs nothing. A value inside a fusion, or one that
/// the run had no need to compute, is computed when it is asked for.
#[derive(Clone, Default)]
pub struct Recording {
    /// What more may be copied.
    room: usize,
    held: HashMap<NodeId, Tensor>,
    /// An engine's outputs of unknown shape, unless they were left out.
    dynamic: HashMap<ValueId, Option<Tensor>>,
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
    left_out: BTreeSet<ItemId>,
}

/// Why a [`Recording`] lacks a value. It prints as a clause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Absence {
    /// The run has not come to it.
    #[error("the run has not come to it")]
    NotReached,
    /// It was over the limit, or is computed from a value that was.
    #[error("it was over what the job may hold")]
    LeftOut,
    /// No output or update of the function depends on its node.
    #[error("the function that ran does not use it")]
    Unused,
    /// The same, or its node ran inside a sharded update.
    #[error("it lies inside a sharded update, or the function that ran does not use it")]
    ShardedOrUnused,
    /// It comes from an input, an engine or a GPU's step whose elements nothing reads.
    #[error("the function uses only its shape, so it is never computed")]
    Unread,
}

type Found = Result<Result<Tensor, Absence>, Fault>;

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
            let copy = bytes.and_then(|bytes| self.room.checked_sub(bytes)).and_then(|room| {
                let copy = tensor.to_tensor(resources.device(tensor.device())).ok()?;
                self.room = room;
                Some(copy)
            });
            if output.memory >= flow.items.len() {
                self.dynamic.extend(output.values.iter().map(|value| (*value, copy.clone())));
            } else if let Some(copy) = copy {
                stage.stored.insert(output.memory, copy);
            } else {
                stage.left_out.insert(output.memory);
            }
        }
    }

    /// A value, unless the run has not computed it, or it was left out.
    ///
    /// # Errors
    /// If it has to be computed, and that fails.
    pub fn value(&self, value: ValueId) -> Result<Option<Tensor>, Fault> {
        self.find(value).map(Result::ok)
    }

    /// The same, with the reason if there is none.
    pub fn find(&self, value: ValueId) -> Result<Result<Tensor, Absence>, Fault> {
        if let Some(tensor) = self.held.get(&value.node) {
            return Ok(Ok(tensor.clone()));
        }
        if let Some(copy) = self.dynamic.get(&value) {
            return Ok(copy.clone().ok_or(Absence::LeftOut));
        }
        // A later plan may have the value too, but only as a source.
        for stage in &self.stages {
            let mut items = stage.plan.whole_flow().items.iter();
            if let Some(id) = items.position(|item| item.values.contains(&value)) {
                return self.item(stage, id);
            }
        }
        let last = self.stages.last().map(|it| it.plan.flow()).filter(|it| it.resume.is_none());
        let is_update = |item: &Item| matches!(item.action, Action::Update { .. });
        Ok(Err(match last {
            None => Absence::NotReached,
            Some(flow) if flow.items.iter().any(is_update) => Absence::ShardedOrUnused,
            Some(_) => Absence::Unused,
        }))
    }

    /// Computes what lies between an item and those that were in memory.
    fn item(&self, stage: &Stage, id: ItemId) -> Found {
        let items = &stage.plan.whole_flow().items;
        let (mut needed, mut open) = (BTreeSet::new(), vec![id]);
        while let Some(next) = open.pop() {
            if needed.insert(next) && stage.derives(next) {
                // A kernel takes its numbers as they are.
                let is_tensor = |&&it: &&ItemId| !matches!(items[it].action, Action::Number(_));
                open.extend(items[next].inputs.iter().filter(is_tensor));
            }
        }
        let mut known = HashMap::new();
        for next in needed {
            let found = match stage.derives(next) {
                true => Ok(stage.derive(next, &known)?),
                false => self.stored(stage, next)?,
            };
            match found {
                Ok(tensor) if next != id => known.insert(next, tensor),
                last => return Ok(last),
            };
        }
        Ok(Err(Absence::NotReached))
    }

    fn stored(&self, stage: &Stage, id: ItemId) -> Found {
        if let Some(tensor) = stage.stored.get(&id) {
            return Ok(Ok(tensor.clone()));
        }
        let is_later = !Arc::ptr_eq(&self.stages[0].plan, &stage.plan);
        match stage.plan.whole_flow().items[id].action {
            Action::Source(Source::Held(node)) if self.held.contains_key(&node) => {
                self.find(node.into())
            }
            Action::Source(Source::Carried(value)) if is_later => self.find(value),
            _ if stage.left_out.contains(&id) => Ok(Err(Absence::LeftOut)),
            _ if stage.is_dropped(id) => Ok(Err(Absence::Unread)),
            _ => Ok(Err(Absence::NotReached)),
        }
    }
}

impl Stage {
    fn is_dropped(&self, id: ItemId) -> bool {
        id >= self.plan.flow().items.len()
    }

    /// Whether an item is made from its operands when it is asked for.
    fn derives(&self, id: ItemId) -> bool {
        use Action::*;
        let item = &self.plan.whole_flow().items[id];
        match item.action {
            View | Number(_) => true,
            Compute(_) => self.fused.contains(&id) || self.is_dropped(id),
            Copy { .. } | Matmul | Lookup | Scatter | Positions | Repack => {
                self.is_dropped(id) && item.device == DeviceId::Cpu
            }
            _ => false,
        }
    }

    /// One operation at a time: a part of a fusion need not have one shape, as a kernel must.
    fn derive(&self, id: ItemId, known: &HashMap<ItemId, Tensor>) -> Result<Tensor, Fault> {
        let (flow, jit) = (self.plan.whole_flow(), &self.jit);
        let item = &flow.items[id];
        let read = |ids: &[ItemId]| Vec::from_iter(ids.iter().map(|it| known[it].as_ref()));
        let new = |device| Tensor::for_overwrite(device, item.element_type, item.shape());
        match &item.action {
            Action::View => {
                let whole = known[&item.inputs[0]].with_element_type(item.element_type)?;
                let offset = whole.layout().offset() + item.layout.offset();
                Ok(whole.with_layout(item.layout.with_offset(offset)?)?)
            }
            Action::Number(argument) => {
                let program = Program::new(Expr::scalar(0, item.dtype()))?;
                let mut output = Tensor::for_overwrite(&Device::cpu(), item.element_type, &[])?;
                let scalars = [number(argument, &self.numbers)];
                jit.kernel(&program)?.run(&[], &scalars, &mut [output.as_mut()?])?;
                Ok(output)
            }
            Action::Compute(_) => {
                let call = kernel::compile(flow, &[id], &[(id, None)], jit)?;
                let scalars = call.scalars.iter().map(|it| number(it, &self.numbers));
                let (scalars, mut output) =
                    (Vec::from_iter(scalars), new(&self.devices[&item.device])?);
                call.kernel.run(&read(&call.inputs), &scalars, &mut [output.as_mut()?])?;
                Ok(output)
            }
            action => {
                let mut output = new(&self.devices[&item.device])?;
                perform(action, &read(&item.inputs), &mut output.as_mut()?, jit)?;
                Ok(output)
            }
        }
    }

    fn new(Context { plan, feeds, resources, .. }: Context<'_>) -> Self {
        let number = |feed: &Feed<'_>| match *feed {
            Feed::Number(number) => Feed::Number(number),
            Feed::Tensor(_) => Feed::Number(Scalar::Bool(false)),
        };
        let devices = BTreeSet::from_iter(plan.whole_flow().items.iter().map(|item| item.device));
        Self {
            plan: plan.clone(),
            jit: resources.jit.clone(),
            numbers: feeds.iter().map(number).collect(),
            devices: devices.into_iter().map(|id| (id, resources.device(id).clone())).collect(),
            left_out: BTreeSet::new(),
            stored: HashMap::new(),
            fused: BTreeSet::new(),
        }
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let copies: usize = self.stages.iter().map(|stage| stage.stored.len()).sum();
        write!(f, "Recording({} tensors)", copies + self.dynamic.values().flatten().count())
    }
}
