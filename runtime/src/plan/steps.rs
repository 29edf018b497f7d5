//! Turns units into steps, and decides when collectives are waited for and parameters written.
//!
//! A collective is waited for by the first step that needs its result. No parameter is written
//! before every step that can fail has ended, so a run that fails changes nothing. A sharded update
//! is the exception: it may write while it runs.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use rankwise_collectives::site::Caller;
use rankwise_jit::{Jit, Kernel};

use super::Request;
use super::fuse::Unit;
use super::item::{Action, Argument, Flow, ItemId, Source};
use super::kernel;
use super::update::{self, UpdateKernel};
use crate::Result;
use crate::graph::operation::Operation;

#[derive(Debug)]
pub struct Step {
    pub task: Task,
    /// The items that it computes. The last stands for the step.
    pub members: Vec<ItemId>,
    pub reads: Vec<ItemId>,
    pub writes: Vec<ItemId>,
    /// Each written item that takes over another's memory, and that other.
    pub replaces: Vec<(ItemId, ItemId)>,
    /// For the `Start` of a sharded update.
    pub update: Option<Arc<UpdateKernel>>,
    /// Where the node of a `Start` was made, once it has run.
    pub caller: OnceLock<Option<Caller>>,
}

#[derive(Debug)]
pub enum Task {
    Kernel(Kernel, Vec<Argument>),
    /// Whatever the action of its one member says.
    Single,
    /// Starts a collective. Its buffers are in flight until the `Finish` with the same member.
    Start,
    Finish,
    /// Copies a new value into its parameter.
    Commit,
    /// Shows an observer a source or a view, which takes no work.
    Show,
}

impl Step {
    fn new(task: Task, member: ItemId, reads: Vec<ItemId>, writes: Vec<ItemId>) -> Self {
        let (replaces, update, caller) = Default::default();
        Self { task, members: vec![member], reads, writes, replaces, update, caller }
    }

    pub fn item(&self) -> ItemId {
        self.members[self.members.len() - 1]
    }
}

struct Writer<'a> {
    request: &'a Request<'a>,
    flow: &'a Flow,
    steps: Vec<Step>,
    /// The collectives that are under way, with the places of their `Start` steps.
    in_flight: BTreeMap<ItemId, usize>,
    /// With an observer: the views of each storage.
    views: HashMap<ItemId, Vec<ItemId>>,
}

/// `in_place` has the new values that sharded updates write over the old.
pub fn steps(
    request: &Request<'_>,
    flow: &Flow,
    units: &[Unit],
    mut in_place: HashMap<ItemId, ItemId>,
    jit: &Jit,
) -> Result<Vec<Step>> {
    let (steps, in_flight, views) = (Vec::new(), BTreeMap::new(), HashMap::new());
    let mut writer = Writer { request, flow, steps, in_flight, views };
    if request.watched.is_some() {
        writer.show_sources();
    }
    if request.may_overwrite() {
        in_place.extend(by_kernels(flow, units));
    }
    for unit in units {
        for &member in &unit.members {
            flow.items[member].inputs.iter().for_each(|&input| writer.finish(flow.storage(input)));
        }
        let id = unit.members[unit.members.len() - 1];
        let item = &flow.items[id];
        let mut step = Step::new(Task::Single, id, item.inputs.clone(), unit.outputs.clone());
        if unit.shape.is_some() {
            let outputs =
                unit.outputs.iter().map(|output| (*output, in_place.get(output).copied()));
            let outputs = Vec::from_iter(outputs);
            let call = kernel::compile(flow, &unit.members, &outputs, jit);
            let call = call.map_err(|error| request.graph.node(item.origin).error(error))?;
            step.replaces.extend(outputs.iter().filter_map(|&(new, old)| Some((new, old?))));
            (step.task, step.reads) = (Task::Kernel(call.kernel, call.scalars), call.inputs);
            step.members.clone_from(&unit.members);
        } else if matches!(item.action, Action::Collective(_)) {
            writer.start(step);
            continue;
        } else if let Some(update) = request
            .order
            .update(item.origin)
            .filter(|_| matches!(item.action, Action::Update { .. }))
        {
            let call = update::compile(request.graph, update, flow, id, jit);
            let (call, reads) = call.map_err(|it| request.graph.node(item.origin).error(it))?;
            (step.update, step.reads) = (Some(Arc::new(call)), reads);
            for (&new, &old) in unit.outputs.iter().zip(&item.inputs[1..]) {
                if in_place.contains_key(&new) {
                    writer.finish_readers_of(old);
                    step.replaces.push((new, old));
                } else {
                    step.reads.push(old);
                }
            }
            writer.start(step);
            continue;
        }
        if !step.replaces.is_empty() {
            writer.finish_all();
        }
        writer.push(step);
    }
    writer.finish_all();
    for &(old, new) in flow.updates.iter().filter(|(old, new)| in_place.get(new) != Some(old)) {
        writer.steps.push(Step::new(Task::Commit, old, vec![new], vec![old]));
    }
    if request.watched.is_none() {
        mark_blocking(&mut writer.steps);
    }
    Ok(writer.steps)
}

impl Writer<'_> {
    fn push(&mut self, step: Step) {
        let written = step.writes.clone();
        self.steps.push(step);
        written.into_iter().for_each(|storage| self.show_views(storage));
    }

    fn start(&mut self, step: Step) {
        self.in_flight.insert(step.item(), self.steps.len());
        self.steps.push(Step { task: Task::Start, ..step });
    }

    fn finish(&mut self, id: ItemId) {
        if let Some(start) = self.in_flight.remove(&id).map(|place| &self.steps[place]) {
            let operation = &self.request.graph.node(self.flow.items[id].origin).operation;
            let is_copied = start.update.is_none()
                && matches!(operation, Operation::Collective { kind, .. } if kind.has_one_buffer());
            let is_held = !is_copied || self.request.watched.is_some();
            let reads = if is_held { start.reads.clone() } else { Vec::new() };
            self.push(Step::new(Task::Finish, id, reads, start.writes.clone()));
        }
    }

    fn finish_readers_of(&mut self, storage: ItemId) {
        let flow = self.flow;
        let reads =
            |&id: &ItemId| flow.items[id].inputs.iter().any(|&it| flow.storage(it) == storage);
        let readers = Vec::from_iter(self.in_flight.keys().copied().filter(reads));
        readers.into_iter().for_each(|id| self.finish(id));
    }

    fn finish_all(&mut self) {
        while let Some((&id, _)) = self.in_flight.first_key_value() {
            self.finish(id);
        }
    }

    fn show_sources(&mut self) {
        for (id, item) in self.flow.items.iter().enumerate() {
            if item.action == Action::View && !item.values.is_empty() {
                self.views.entry(item.inputs[0]).or_default().push(id);
            }
        }
        for (id, item) in self.flow.items.iter().enumerate() {
            if matches!(item.action, Action::Source(Source::Feed(_) | Source::Held(_))) {
                self.steps.push(Step::new(Task::Show, id, vec![id], Vec::new()));
            }
            if matches!(item.action, Action::Source(_)) {
                self.show_views(id);
            }
        }
    }

    fn show_views(&mut self, storage: ItemId) {
        for view in self.views.remove(&storage).unwrap_or_default() {
            self.steps.push(Step::new(Task::Show, view, vec![view], Vec::new()));
        }
    }
}

/// The new values that their kernels can write straight into their parameters.
fn by_kernels(flow: &Flow, units: &[Unit]) -> HashMap<ItemId, ItemId> {
    // For each storage, the first unit that may overwrite it. A kernel can overwrite an operand
    // that it reads as it is, and not one that it reads through a view.
    let mut free_from = vec![0; flow.items.len()];
    let mut makers = HashMap::new();
    let mut quiet_from = 0;
    for (number, unit) in units.iter().enumerate() {
        for item in unit.members.iter().map(|&member| &flow.items[member]) {
            for &input in &item.inputs {
                let storage = flow.storage(input);
                free_from[storage] = free_from[storage].max(number + usize::from(storage != input));
            }
            if item.action.can_fail() {
                quiet_from = number;
            }
        }
        if unit.shape.is_some() && unit.axis.is_none() {
            makers.extend(unit.outputs.iter().map(|&output| (output, number)));
        }
    }
    for &(_, result) in &flow.results {
        makers.remove(&flow.storage(result));
    }
    let is_safe = |&&(old, new): &&(ItemId, ItemId)| {
        makers.get(&new).is_some_and(|&maker| maker >= free_from[old].max(quiet_from))
    };
    flow.updates.iter().filter(is_safe).map(|&(old, new)| (new, old)).collect()
}

/// Marks the updates that are followed only by others, up to a wait.
fn mark_blocking(steps: &mut [Step]) {
    let mut is_awaited = false;
    for step in steps.iter_mut().rev() {
        match step.update.as_mut().and_then(Arc::get_mut) {
            Some(update) => update.blocks = is_awaited,
            None => is_awaited = matches!(step.task, Task::Finish),
        }
    }
}
