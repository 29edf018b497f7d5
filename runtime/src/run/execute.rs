//! Takes the steps of one plan.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rankwise_collectives::site::Caller;
use rankwise_devices::{DeviceId, Tensor, TensorMut, TensorRef};
use rankwise_jit::Jit;

use super::checks::Checks;
use super::feed::number;
use super::gpu::Timer;
use super::memory::Memory;
use super::observer::{Context, Event, Observer, Seen};
use super::profile::Profiler;
use super::resources::Resources;
use super::{Feed, host, matmul};
use crate::engine::Output;
use crate::error::require;
use crate::graph::definition::Definition;
use crate::graph::hosting::check_output;
use crate::graph::infer::infer;
use crate::graph::operation::Operation;
use crate::plan::Plan;
use crate::plan::item::Action;
use crate::plan::order::Order;
use crate::plan::steps::{Step, Task};
use crate::{Error, Fact, Fault, Node, Result, ValueId};

/// How far a run has come with its collectives.
pub struct Progress<'a> {
    pub order: &'a Order,
    pub has_updates: bool,
    pub started: usize,
    /// Whether a sharded update, or any update of a session with a GPU, has changed a parameter.
    pub written: Arc<AtomicBool>,
}

impl Progress<'_> {
    /// A run that fails after a collective has started can leave this rank out of step: its peers
    /// would wait for the next collective, or make an update that it doesn't. So they are told.
    pub fn abandon(&mut self, resources: &Resources<'_>, error: &Error) {
        let started = std::mem::take(&mut self.started);
        if started > 0 && (started < self.order.collectives || self.has_updates) {
            let groups = self.order.groups.iter().filter_map(|name| resources.group(name).ok());
            groups.filter(|group| group.error().is_none()).for_each(|group| group.abort(error));
        }
    }
}

pub struct Execution<'a, 's, 'o> {
    pub graph: &'a Definition,
    pub function: usize,
    pub plan: &'a Arc<Plan>,
    pub feeds: &'a [Feed<'a>],
    pub resources: &'a mut Resources<'s>,
    pub progress: &'a mut Progress<'o>,
    pub observer: Option<&'a mut (dyn Observer + 's)>,
    pub profiler: Option<&'a mut Profiler>,
    /// The outputs that an engine allocated, as their shapes were unknown.
    pub dynamic: Vec<(ValueId, Tensor)>,
    pub checks: Checks,
}

impl Execution<'_, '_, '_> {
    pub fn run(&mut self, memory: &mut Memory<'_>) -> Result<()> {
        let mut timers = Vec::new();
        let outcome = self.plan.steps().iter().try_for_each(|step| {
            if matches!(step.task, Task::Start | Task::Commit) || !step.replaces.is_empty() {
                self.checks.settle(self.graph)?;
            }
            if self.observer.is_some() && !matches!(step.task, Task::Finish) {
                self.show(step, memory, false)?;
            }
            let node = self.graph.node(self.plan.flow().items[step.item()].origin);
            let taken = match self.profiler {
                Some(_) => {
                    self.time(step, node, memory).map(|it| timers.extend(it.zip(Some(step))))
                }
                None => self.take(step, node, memory),
            };
            taken.map_err(|fault| node.error(fault))?;
            let is_in_place = matches!(step.task, Task::Kernel(..)) && !step.replaces.is_empty();
            if (is_in_place || matches!(step.task, Task::Commit)) && !self.resources.gpus.is_empty()
            {
                // A GPU loads a kernel at its first call, so a later step can still fail.
                self.progress.written.store(true, Ordering::Relaxed);
            }
            if self.observer.is_some() && !matches!(step.task, Task::Start) {
                self.checks.settle(self.graph)?;
                self.show(step, memory, true)?;
            }
            Ok(())
        });
        // A bad index comes before any other failure, which it may have caused.
        let outcome = self.checks.settle(self.graph).and(outcome);
        if let Some(profiler) = &mut self.profiler {
            // A GPU that has failed tells whoever next reads from it.
            for (time, step) in timers.iter().filter_map(|it| Some((it.0.elapsed().ok()?, it.1))) {
                profiler.record(self.function, self.plan.flow(), step, time);
            }
        }
        // Before the memory waits for its collectives, which an abort cuts short.
        outcome.inspect_err(|error| self.progress.abandon(self.resources, error))
    }

    /// Takes a step, and records its time, unless only a GPU's timer can tell it later.
    #[cold]
    fn time(
        &mut self,
        step: &Step,
        node: &Node,
        memory: &mut Memory<'_>,
    ) -> Result<Option<Timer>, Fault> {
        let device = self.plan.flow().items[step.item()].device;
        if device != DeviceId::Cpu && !matches!(step.task, Task::Finish | Task::Show) {
            let mut timer = Timer::start(self.resources.device(device).stream())?;
            self.take(step, node, memory)?;
            timer.stop()?;
            return Ok(Some(timer));
        }
        let start = Instant::now();
        self.take(step, node, memory)?;
        if let Some(profiler) = &mut self.profiler {
            profiler.record(self.function, self.plan.flow(), step, start.elapsed());
        }
        Ok(None)
    }

    fn take(&mut self, step: &Step, node: &Node, memory: &mut Memory<'_>) -> Result<(), Fault> {
        match (&step.task, &node.operation) {
            (Task::Show, _) => return Ok(()),
            (Task::Finish, _) => return Ok(memory.finish(step.item())?),
            (Task::Start, Operation::Collective { kind, group }) => {
                let group = self.resources.group(group)?;
                let caller = || Caller::at(&node.location.file, node.location.line);
                let _caller = step.caller.get_or_init(caller).map(Caller::enter);
                match &step.update {
                    Some(call) => memory.start_update(
                        step,
                        call,
                        self.feeds,
                        group,
                        &self.progress.written,
                    )?,
                    None => memory.start(step, *kind, group)?,
                }
                self.progress.started += 1;
                return Ok(());
            }
            _ => {}
        }
        let (inputs, mut outputs) = memory.operands(step)?;
        if let Task::Kernel(kernel, arguments) = &step.task {
            let scalars = Vec::from_iter(arguments.iter().map(|it| number(it, self.feeds)));
            return Ok(kernel.run(&inputs, &scalars, &mut outputs)?);
        }
        let (output, action) = (&mut outputs[0], &self.plan.flow().items[step.item()].action);
        if let Some(stream) = output.stream()
            && let Some(gpu) = self.resources.gpus.get_mut(&output.device())
            && !matches!(action, Action::Engine { .. })
        {
            self.checks.add(node.id, action, &inputs, output.as_ref(), stream)?;
            return gpu.perform(&self.resources.jit, action, &inputs, output);
        }
        match action {
            Action::Engine { bound, .. } => {
                self.engine(node, &inputs, outputs, bound.iter().map(Option::is_some))
            }
            action => perform(action, &inputs, output, &self.resources.jit),
        }
    }

    /// `memory` is the workspace, and then the outputs that are bound.
    fn engine(
        &mut self,
        node: &Node,
        inputs: &[TensorRef<'_>],
        memory: Vec<TensorMut<'_>>,
        is_bound: impl Iterator<Item = bool> + Clone,
    ) -> Result<(), Fault> {
        let mut memory = memory.into_iter();
        let workspace = memory.next().filter(|workspace| !workspace.layout().is_empty());
        let mut slots = vec![None; node.outputs.len()];
        let outputs = slots.iter_mut().zip(is_bound.clone()).filter_map(|(slot, is_bound)| {
            if is_bound { memory.next().map(Output::Bound) } else { Some(Output::Dynamic(slot)) }
        });
        self.resources.run_engine(node, inputs, &mut Vec::from_iter(outputs), workspace)?;

        let ports = node.model().map_or(&[][..], |model| model.outputs());
        if is_bound.clone().all(|is_bound| is_bound) {
            return Ok(());
        }
        let fact = |it: &TensorRef<'_>| Fact::fixed(it.element_type(), it.shape(), it.device());
        let facts = infer(node, &Vec::from_iter(&Vec::from_iter(inputs.iter().map(fact))), None)?;
        for (output, (slot, is_bound)) in slots.into_iter().zip(is_bound).enumerate() {
            let (port, fact) = (&ports[output], &facts[output]);
            require!(is_bound || slot.is_some(), "the engine gave nothing for {port}");
            let Some(tensor) = slot else { continue };
            let fits = port.accepts(tensor.element_type()) && tensor.device().id() == fact.device;
            require!(fits, "the engine gave {tensor:?} for {port}");
            check_output(port, fact, tensor.shape())?;
            let tensor = tensor.contiguous()?.with_element_type(fact.element_type)?;
            self.dynamic.push((ValueId { node: node.id, output }, tensor));
        }
        Ok(())
    }

    #[inline(never)]
    fn show(&mut self, step: &Step, memory: &Memory<'_>, has_run: bool) -> Result<()> {
        let (Some(observer), false) = (&mut self.observer, matches!(step.task, Task::Commit))
        else {
            return Ok(());
        };
        let is_minor =
            matches!(step.task, Task::Show) || !has_run && !matches!(step.task, Task::Start);
        if is_minor && observer.is_brief() {
            return Ok(());
        }
        let (graph, flow) = (self.graph, self.plan.flow());
        let item = &flow.items[step.item()];
        let (reads, writes) = match (&step.task, &item.action) {
            (Task::Show, _) => (&item.inputs[..], &step.members[..]),
            // The workspace is nobody's business.
            (_, Action::Engine { .. }) => (&step.reads[..], &step.writes[1..]),
            _ => (&step.reads[..], &step.writes[..]),
        };
        let writes = if has_run { writes } else { &[] };
        let mut outputs = Vec::with_capacity(writes.len());
        // A loop, since collecting results would copy each of these large views several times.
        for &id in writes {
            match memory.read(id) {
                Ok(tensor) => outputs.push(Seen::new(flow, id, tensor)),
                Err(fault) => return Err(graph.node(item.origin).error(fault)),
            }
        }
        if has_run && matches!(item.action, Action::Engine { .. }) {
            let own = self.dynamic.iter().filter(|(value, _)| value.node == item.origin);
            outputs.extend(own.map(|(value, tensor)| Seen {
                values: std::slice::from_ref(value),
                tensor: tensor.as_ref(),
                memory: flow.items.len() + value.output,
                maker: value.node,
            }));
        }
        let context =
            Context { graph, flow, plan: self.plan, feeds: self.feeds, resources: self.resources };
        let (members, inputs) = (&step.members[..], OnceCell::new());
        let event = Event { context, memory, members, reads, inputs, outputs };
        let verdict = if has_run { observer.after(&event) } else { observer.before(&event) };
        verdict.map_err(Error::Stopped)
    }
}

/// Takes, on the CPU, a step that is no kernel, collective or engine.
pub(super) fn perform(
    action: &Action,
    inputs: &[TensorRef<'_>],
    output: &mut TensorMut<'_>,
    jit: &Jit,
) -> Result<(), Fault> {
    match action {
        Action::Source(_) => Ok(output.copy_from(inputs[0])?),
        Action::Copy { windows, clear } => host::copy(inputs, windows, *clear, output),
        Action::Matmul => matmul::matmul(inputs[0], inputs[1], output, jit),
        Action::Lookup => host::lookup(inputs[0], inputs[1], output),
        Action::Scatter => host::scatter(inputs[0], inputs[1], output),
        Action::Pick => host::pick(inputs[0], inputs[1], output),
        Action::Positions => host::positions(output),
        Action::Repack => host::repack(inputs[0], output),
        action => Err(format!("{action:?} is not a step").into()),
    }
}
