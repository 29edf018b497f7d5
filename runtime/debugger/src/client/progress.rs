//! What the client does as a session moves through a step.

use rankwise_devices::{Device, Tensor, TensorRef};
use rankwise_runtime::{Event, NodeId, Recording, Seen, Step, ValueId};
use rankwise_watch::Error;
use rankwise_watch::inspect::{Taint, value_of};

use super::Client;
use super::held::{Frame, Values};
use super::outline::Dialect;
use super::protocol::Until;
use super::watchpoints::{Hit, Lineage, Observed, Role};
use crate::model::Point;
use crate::sync::lock;

impl Client {
    /// Returns whether there is a server.
    pub fn step_started(&mut self, graph: usize, step: &mut Step<'_>) -> Result<bool, Error> {
        if self.open() {
            self.send_graphs();
            let hits = self.settle(graph, step);
            self.stop(hits)?;
        }
        let is_open = self.is_open()?;
        if is_open {
            self.send_graphs();
        }
        // With no server there are no watchpoints, so this lets everything fuse again.
        let (wanted, track) = (self.watchpoints.singled_out(graph), &mut self.tracks[graph]);
        track.split.difference(&wanted).for_each(|&node| step.unwatch(NodeId(node)));
        wanted.iter().for_each(|&node| step.watch(NodeId(node)));
        track.split = wanted;
        if is_open {
            let recording = Recording::new(step, self.options.hold_limit);
            self.begin(graph, Values::Recorded(recording));
        }
        Ok(is_open)
    }

    /// Steps are counted over all of a rank's graphs, as a server needs their numbers to rise.
    pub(super) fn begin(&mut self, graph: usize, values: Values) {
        let mut held = lock(&self.held);
        let step = held.at.step + 1;
        held.at = Point { step, order: 0 };
        held.node.clear();
        held.graphs[graph].begin(Frame::new(step, values));
        self.tracks[graph].seen.clear();
        self.watchpoints.forget_hits();
    }

    pub fn before(
        &mut self,
        graph: usize,
        event: &Event<'_>,
        taints: &[Taint],
    ) -> Result<(), Error> {
        if !self.is_open()? {
            return Ok(());
        }
        let order = lock(&self.held).at.order;
        let observed = |it: &Taint| Observed {
            value: it.value,
            order,
            role: Role::Escape,
            lineage: Some(Lineage::of(it, event.graph())),
        };
        let hits = self.observe(graph, taints.iter().map(observed), &live(event.inputs()));
        if !hits.is_empty() || lock(&self.held).is_stop_due() {
            self.stop(hits)?;
        }
        if event.node().is_collective() {
            let mut held = lock(&self.held);
            let name = held.graphs[graph].outline.names[event.node().id().0].clone();
            held.collectives.push_back(name);
        }
        Ok(())
    }

    pub fn after(
        &mut self,
        graph: usize,
        event: &Event<'_>,
        taints: &[Taint],
    ) -> Result<(), Error> {
        if !self.is_open()? {
            return Ok(());
        }
        let mut guard = lock(&self.held);
        let held = &mut *guard;
        held.at.order += 1;
        let (order, values) = (held.at.order, &mut held.graphs[graph]);
        if let Some(Frame { values: Values::Recorded(recording), evidence, .. }) = &mut values.now {
            recording.record(event);
            let kept =
                taints.iter().flat_map(|it| it.origin.operands.iter().chain(&it.origin.result));
            evidence.extend(kept.filter_map(|it| Some((it.value, it.copy.clone()?))));
        }
        let name = &values.outline.names[event.node().id().0];
        held.collectives.retain(|started| started != name);
        held.node.clone_from(name);
        drop(guard);

        let (mut seen, lineage) = (Vec::new(), |it| Lineage::of(it, event.graph()));
        for output in event.outputs() {
            let taint = taints.iter().find(|taint| output.values.contains(&taint.value));
            for (index, &value) in output.values.iter().enumerate() {
                // A NaN in equal values is reported once, unless they are watched by name.
                let role = if event.is_passive() || index > 0 { Role::Aside } else { Role::Output };
                seen.push(Observed { value, order, role, lineage: taint.map(lineage) });
            }
        }
        let is_output = |node: NodeId| {
            event.outputs().iter().flat_map(|it| it.values).any(|it| it.node == node)
        };
        let inner = event.nodes().into_iter().filter(|it| event.is_fused() && !is_output(it.id()));
        seen.extend(inner.map(|it| {
            let value = it.id().into();
            let lineage = taints.iter().find(|taint| taint.value == value).map(lineage);
            let role = if lineage.is_some() { Role::Output } else { Role::Aside };
            Observed { value, order, role, lineage }
        }));
        // A parameter is checked between steps.
        seen.retain(|it| !event.graph()[it.value.node.0].is_parameter());
        seen.sort_by_key(|it| it.value);
        let nodes = Vec::from_iter(seen.iter().map(|it| it.value.node.0));
        let (mut live, inner) = (live(event.outputs()), self.replay(graph, event, &seen));
        live.extend(inner.iter().map(|(value, copy)| (*value, copy.as_ref())));
        let hits = self.observe(graph, seen, &live);
        self.pass(graph, nodes, event.is_passive(), hits)
    }

    /// Copies of the values inside a fusion that a watchpoint is about. One replay gives them all,
    /// also where the fusion's inputs were too large to hold.
    fn replay(&self, graph: usize, event: &Event<'_>, seen: &[Observed]) -> Vec<(ValueId, Tensor)> {
        let (held, mut copies) = (lock(&self.held), Vec::new());
        let is_output =
            |it: &Observed| event.outputs().iter().any(|out| out.values.contains(&it.value));
        let wanted = seen
            .iter()
            .filter(|it| !is_output(it) && self.watchpoints.is_any_due(&held, graph, it));
        let wanted = Vec::from_iter(wanted.map(|it| it.value));
        drop(held);
        if !wanted.is_empty() {
            let _what_is_missing_is_looked_up = event.replay(|operation| {
                for output in operation.outputs() {
                    let values = output.values.iter().filter(|value| wanted.contains(value));
                    let copy =
                        |it: &ValueId| Some((*it, output.tensor.to_tensor(&Device::cpu()).ok()?));
                    copies.extend(values.filter_map(copy));
                }
            });
        }
        copies
    }

    /// Makes the stops that are due now that `nodes` have run as one.
    pub(super) fn pass(
        &mut self,
        graph: usize,
        mut nodes: Vec<usize>,
        is_passive: bool,
        mut hits: Vec<Hit>,
    ) -> Result<(), Error> {
        let mut held = lock(&self.held);
        if held.dialect == Dialect::MindInsight && self.until == Until::NextNode {
            drop(held);
            // It runs to a node by single steps, so it must see each by name.
            nodes.dedup();
            for node in nodes {
                if self.until == Until::NextNode && self.is_open()? {
                    let mut held = lock(&self.held);
                    held.node = held.graphs[graph].outline.names[node].clone();
                    drop(held);
                    self.stop(std::mem::take(&mut hits))?;
                }
            }
            return Ok(());
        }
        let names = &held.graphs[graph].outline.names;
        let has_arrived = match &self.until {
            Until::EndOfStep => false,
            Until::NextNode => !is_passive && !nodes.is_empty(),
            Until::Node(target) => nodes.iter().any(|&node| names.get(node) == Some(target)),
        };
        if let (Until::Node(target), true) = (&self.until, has_arrived) {
            held.node.clone_from(target);
        }
        let is_due = has_arrived || held.is_stop_due() || !hits.is_empty();
        drop(held);
        if is_due { self.stop(hits) } else { Ok(()) }
    }

    pub fn step_ended(
        &mut self,
        graph: usize,
        step: &Step<'_>,
        failure: Option<String>,
    ) -> Result<(), Error> {
        lock(&self.held).collectives.clear();
        self.note_failure(failure.as_deref());
        if !self.is_open()? || failure.is_some() {
            return Ok(());
        }
        let hits = self.settle(graph, step);
        self.stop(hits)
    }

    /// Ends a step, and checks the parameters.
    fn settle(&mut self, graph: usize, step: &Step<'_>) -> Vec<Hit> {
        let mut held = lock(&self.held);
        let at = Point::end_of(held.at.step);
        let frame = Frame::new(at.step, Values::Recorded(Recording::new(step, 0)));
        (held.graphs[graph].settled, held.at, held.node) = (Some(frame), at, String::new());
        drop(held);
        let parameters = step.nodes().iter().filter(|node| node.is_parameter());
        let observed = |value: ValueId| Observed {
            value,
            order: at.order,
            role: Role::Parameter,
            lineage: None,
        };
        self.observe(graph, parameters.map(|node| observed(node.id().into())), &[])
    }

    fn observe(
        &mut self,
        graph: usize,
        new: impl IntoIterator<Item = Observed>,
        live: &[(ValueId, TensorRef<'_>)],
    ) -> Vec<Hit> {
        let (seen, mut hits) = (&mut self.tracks[graph].seen, Vec::new());
        let start = seen.len();
        seen.extend(new);
        self.watchpoints.check(&lock(&self.held), graph, &seen[start..], live, &mut hits);
        hits
    }
}

fn live<'a>(tensors: &[Seen<'a>]) -> Vec<(ValueId, TensorRef<'a>)> {
    let names =
        |seen: &Seen<'a>| [value_of(seen)].into_iter().chain(seen.values.iter().skip(1).copied());
    tensors.iter().flat_map(|seen| names(seen).map(|value| (value, seen.tensor))).collect()
}
