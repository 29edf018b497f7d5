//! What the client does as a probe moves through a step.

use std::collections::{HashMap, HashSet};

use rankwise_devices::{Device, Tensor, TensorRef};
use rankwise_runtime::NodeId;
use rankwise_watch::inspect::{Blame, Report, Source};
use rankwise_watch::{Error, Operation, Phase};

use super::held::{Frame, Graph, Reported, Values};
use super::modules::{Modules, is_clutter};
use super::watchpoints::{Lineage, Observed, Role};
use super::{Client, State};
use crate::model::Point;
use crate::sync::lock;

/// What only the running thread knows of a probe.
#[derive(Default)]
pub(super) struct Reports {
    modules: Modules,
    /// `None` between steps.
    step: Option<Progress>,
    /// The parameters that their last update has left not finite.
    spoilt: HashSet<usize>,
}

#[derive(Default)]
struct Progress {
    /// How many more bytes may be copied, and how many more for origins and their operands.
    room: usize,
    room_for_evidence: usize,
    /// That of the last operation.
    place: u64,
    /// The node and the order of each report that is an origin, by its number.
    origins: HashMap<usize, (usize, u64)>,
    /// Where each node is among what the step has seen. A model may run often in one step.
    seen: HashMap<(usize, Role), usize>,
}

impl Client {
    /// Starts a probe's step, unless it has begun.
    fn begin_reports(&mut self, graph: usize) {
        if self.tracks[graph].reports.step.is_none() {
            self.begin(graph, Values::Reported(Reported::default()));
            let (room, room_for_evidence) = (self.options.hold_limit, self.options.dump_limit);
            let step = Progress { room, room_for_evidence, ..Progress::default() };
            self.tracks[graph].reports.step = Some(step);
        }
    }

    pub fn reported(&mut self, graph: usize, report: &Report<'_>) -> Result<(), Error> {
        if report.operation.is_some() {
            // A framework's first step is long, and is where a job is likeliest to hang.
            self.open();
        }
        let is_open = self.is_open()?;
        if matches!(self.state, State::Closed) || is_clutter(report) {
            return Ok(());
        }
        self.begin_reports(graph);
        let (track, mut guard) = (&mut self.tracks[graph], lock(&self.held));
        let held = &mut *guard;
        let (values, reports) = (&mut held.graphs[graph], &mut track.reports);
        let seen = reports.take(values, &mut held.at.order, report)?;
        for observed in &seen {
            let Some(step) = &mut reports.step else { break };
            let key = (observed.value.node.0, observed.role);
            let place = *step.seen.entry(key).or_insert(track.seen.len());
            match track.seen.get_mut(place) {
                Some(earlier) => *earlier = observed.clone(),
                None => track.seen.push(observed.clone()),
            }
        }
        // The server learns of the first step's names when that has ended, and of others as needed.
        if !is_open || values.outline.names.is_empty() {
            return Ok(());
        }
        let nodes = Vec::from_iter(seen.iter().map(|it| it.value.node.0));
        let is_new = values.outline.names.len() < values.outline.entries.len();
        values.outline.name_new(held.dialect);
        held.node.clone_from(&values.outline.names[nodes[0]]);
        if is_new {
            self.watchpoints.resolve(held);
        }
        let (live, mut hits) = (seen.iter().map(|it| (it.value, report.tensor)), Vec::new());
        self.watchpoints.check(held, graph, &seen, &Vec::from_iter(live), &mut hits);
        drop(guard);
        let is_passive = report.operation.is_some_and(|it| !is_a_stop(it.phase));
        self.pass(graph, nodes, is_passive, hits)
    }

    /// A probe's first stop is the end of its first step, as its names are known only then.
    pub fn reports_ended(&mut self, graph: usize) -> Result<(), Error> {
        if matches!(self.state, State::Closed) {
            return self.is_open().map(drop);
        }
        self.begin_reports(graph);
        self.tracks[graph].reports.step = None;
        if lock(&self.held).graphs[graph].outline.entries.is_empty() {
            return Ok(());
        }
        self.open();
        if !self.is_open()? {
            return Ok(());
        }
        let is_first = lock(&self.held).graphs[graph].outline.names.is_empty();
        self.send_graphs();
        let (mut held, mut hits) = (lock(&self.held), Vec::new());
        (held.at, held.node) = (Point::end_of(held.at.step), String::new());
        if let Some(Frame { values: Values::Reported(all), .. }) = &mut held.graphs[graph].now {
            all.is_complete = true;
        }
        if is_first {
            self.watchpoints.check(&held, graph, &self.tracks[graph].seen, &[], &mut hits);
        }
        drop(held);
        self.stop(hits)
    }
}

impl Reports {
    /// Adds a report to the graph, and holds its value. The first of what it returns is its own node.
    fn take(
        &mut self,
        graph: &mut Graph,
        order: &mut u64,
        report: &Report<'_>,
    ) -> Result<Vec<Observed>, Error> {
        let (step, outline) = (self.step.get_or_insert_default(), &mut graph.outline);
        let (node, parameter) = self.modules.add(outline, report);
        // Places are alike on all ranks, which the number of reports is not once one has a NaN.
        *order += match report.operation {
            Some(it) => it.place.saturating_sub(std::mem::replace(&mut step.place, it.place)),
            None => 1,
        };
        // An update has its parameter's number, and may only pass on what that held.
        let is_heir = parameter.is_some() && step.origins.contains_key(&report.number);
        let origin = report.blame.filter(|it| it.origin == report.number && !is_heir);
        step.origins.extend(origin.map(|it| (it.origin, (node, *order))));

        if let Some(Frame { values: Values::Reported(all), evidence, .. }) = &mut graph.now {
            let earlier = all.tensors.remove(&node).flatten();
            step.room += earlier.map_or(0, |it| bytes(it.as_ref()));
            let copy = copy_within(report.tensor, &mut step.room)?;
            all.updated.extend(parameter.map(|it| (it, copy.clone())));
            all.tensors.insert(node, copy);
            if let Some(operation) = report.operation
                && origin.is_some_and(|it| !it.is_expected)
            {
                let reads = operation.reads.iter().filter_map(|&(label, tensor)| {
                    Some((self.modules.operand(outline, node, label, tensor?)?, tensor?))
                });
                for (node, tensor) in [(node, report.tensor)].into_iter().chain(reads) {
                    if all.tensors.get(&node).is_none_or(Option::is_none) {
                        let copy = copy_within(tensor, &mut step.room_for_evidence)?;
                        evidence.extend(copy.map(|copy| (NodeId(node).into(), copy)));
                        all.tensors.insert(node, None);
                    }
                }
            }
        }

        let lineage = report.blame.map(|Blame { origin, source, effect, .. }| {
            let (origin, order) = step.origins.get(&origin).copied().unwrap_or((node, *order));
            Lineage {
                origin: NodeId(origin).into(),
                order,
                effect,
                is_received: source == Source::Received || self.spoilt.contains(&origin),
                is_meant: !effect.any(),
                may_be_mask: true,
            }
        });
        if let Some(parameter) = parameter {
            self.spoilt.remove(&parameter);
            self.spoilt.extend(report.blame.filter(|it| !it.is_expected).map(|_| parameter));
        }
        let role = match report.operation {
            None => Role::Report,
            Some(Operation { phase: Phase::Parameter, .. }) => {
                Role::Weight { is_trained: self.modules.is_trained(node) }
            }
            Some(_) => Role::Output,
        };
        let roles = [(node, role)].into_iter().chain(parameter.map(|it| (it, Role::Updated)));
        let observed =
            |(node, role)| Observed { value: NodeId(node).into(), order: *order, role, lineage };
        Ok(roles.map(observed).collect())
    }
}

/// Whether a single step stops there. It goes by modules, and not by their parameters.
fn is_a_stop(phase: Phase) -> bool {
    matches!(phase, Phase::Forward | Phase::Loss | Phase::Backward)
}

fn bytes(tensor: TensorRef<'_>) -> usize {
    tensor.element_type().bytes(tensor.layout().len()).unwrap_or(usize::MAX)
}

fn copy_within(tensor: TensorRef<'_>, room: &mut usize) -> Result<Option<Tensor>, Error> {
    let Some(left) = room.checked_sub(bytes(tensor)) else { return Ok(None) };
    *room = left;
    Ok(Some(tensor.to_tensor(&Device::cpu())?))
}
