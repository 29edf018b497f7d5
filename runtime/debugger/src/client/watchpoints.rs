//! A server's watchpoints, and their hits among the values that a step has shown.

use std::collections::{BTreeMap, HashMap, HashSet};

use rankwise_devices::ElementType;
use rankwise_runtime::{Node, TensorRef, ValueId};
use rankwise_watch::inspect::{Condition, NonFinite, Origin, Source, Statistics, Taint, is_finite};

use super::held::Held;
use super::outline::Dialect;
use crate::model::{Name, Point};

/// MindInsight names every node of a scope. Looking for NaNs in more nodes than this splits no
/// fusion, as for a scope.
const MAX_NAMED: usize = 32;

/// A value that a step has come to.
#[derive(Clone, Debug)]
pub(super) struct Observed {
    pub value: ValueId,
    pub order: u64,
    pub role: Role,
    pub lineage: Option<Lineage>,
}

/// Where a value that is not finite has that from, in a session or among a probe's operations.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lineage {
    pub origin: ValueId,
    pub order: u64,
    /// What a watch takes it for.
    pub effect: NonFinite,
    /// The origin has it from another rank, or from an earlier step.
    pub is_received: bool,
    /// It is a mask, or has done no harm yet and may never.
    pub is_meant: bool,
    /// A threshold may pass over it if it is all negative infinities.
    pub may_be_mask: bool,
}

impl Lineage {
    pub fn of(taint: &Taint, graph: &[Node]) -> Self {
        let Origin { value: origin, order, source, .. } = *taint.origin;
        Self {
            origin,
            order,
            effect: taint.effect(),
            is_received: source == Source::Received,
            is_meant: taint.is_mask(),
            may_be_mask: graph[origin.node.0].kind() == "log" && taint.escape.is_none(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    /// A kernel's or an operation's output, which has a lineage unless it is finite.
    Output,
    /// A report that has no operation.
    Report,
    /// A reported parameter, before it is used. If it is trained, its thresholds are tested afterwards.
    Weight { is_trained: bool },
    /// The same, after the optimiser's step.
    Updated,
    /// A parameter, between steps.
    Parameter,
    /// An input, a view, or a value inside a fusion. Its NaNs show in an output if they matter, so
    /// unless it is watched by name, only thresholds are about it, and they test what is finite.
    Aside,
    /// What a collective is about to spread.
    Escape,
}

#[derive(Debug)]
pub(super) struct Hit {
    pub watchpoint: i32,
    pub at: Point,
    pub tensor: Name,
    /// What its node read.
    pub inputs: Vec<Name>,
    pub cause: Cause,
    pub verdict: Verdict,
    pub summary: Option<Summary>,
}

/// What a hit's node has to do with its NaN or infinity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    Unknown,
    /// It made it from finite inputs.
    Origin,
    /// It got it from an input, or from another rank.
    PassedOn,
}

/// Why a value is a hit.
#[derive(Clone, Copy, Debug)]
pub(super) enum Verdict {
    /// Its statistics meet the condition.
    Tested,
    /// A NaN or an infinity that meets it came from there.
    Traced,
    /// MindInsight tests no such value, and expects to be told.
    Untestable { non_finite: NonFinite, lacks_previous: bool },
}

/// A tensor without its elements.
#[derive(Debug)]
pub(super) struct Summary {
    pub element_type: ElementType,
    pub shape: Vec<usize>,
    pub statistics: Statistics,
}

impl Summary {
    pub fn new(tensor: TensorRef<'_>, statistics: Statistics) -> Self {
        Self { element_type: tensor.element_type(), shape: tensor.shape().to_vec(), statistics }
    }
}

#[derive(Debug)]
struct Watchpoint {
    condition: Condition,
    /// Each graph and node, with the name that the server gave it.
    nodes: HashMap<(usize, usize), String>,
    /// Those that no graph has yet.
    unknown: Vec<String>,
    /// Each with its `/`. Everything is in the empty one.
    scopes: Vec<String>,
}

impl Watchpoint {
    fn resolve(&mut self, held: &Held) {
        self.unknown
            .retain(|name| held.find(name).map(|it| self.nodes.insert(it, name.clone())).is_none());
    }

    fn singles_out(&self, node: (usize, usize)) -> bool {
        let is_broad = self.condition.is_about_non_finite() && self.nodes.len() > MAX_NAMED;
        !is_broad && self.nodes.contains_key(&node)
    }

    fn covers(&self, node: (usize, usize), name: &str) -> bool {
        self.nodes.contains_key(&node) || self.scopes.iter().any(|scope| name.starts_with(scope))
    }

    fn is_due(&self, held: &Held, graph: usize, seen: &Observed) -> bool {
        let (node, role, step) = ((graph, seen.value.node.0), seen.role, held.at.step);
        let outline = &held.graphs[graph].outline;
        // A probe's first step is checked once the server knows its names.
        let Some(name) = outline.names.get(node.1) else { return false };
        let is_initial = matches!(role, Role::Report | Role::Weight { .. });
        let is_timely = self.condition.is_about_initialization() == (step == 0)
            || self.condition.is_about_initialization() && is_initial && step == 1;
        let is_named = self.singles_out(node);
        let is_clean = role == Role::Output && seen.lineage.is_none();
        let is_idle = is_clean || seen.lineage.is_some_and(|it| it.is_meant) && !is_named;
        let is_measured = || {
            let (entry, condition) = (&outline.entries[node.1], &self.condition);
            let dtype = entry.outputs[seen.value.output].0.dtype();
            !(condition.is_about_non_finite() || condition.is_about_change())
                && entry.kind != "constant"
                && dtype.is_none_or(|dtype| dtype.is_float())
        };
        is_timely
            && !(self.condition.is_about_non_finite() && is_idle)
            && match role {
                Role::Aside => is_named || is_measured() && self.covers(node, name),
                Role::Escape | Role::Weight { is_trained: true } => {
                    self.condition.is_about_non_finite() && self.covers(node, name)
                }
                Role::Weight { .. } if self.condition.is_about_change() => false,
                Role::Output if self.condition.is_about_change() => is_named,
                _ => self.covers(node, name),
            }
    }
}

#[derive(Debug, Default)]
pub(super) struct Watchpoints {
    all: BTreeMap<i32, Watchpoint>,
    /// The origins that have been reported in this step, for each watchpoint.
    told: HashSet<(i32, usize, ValueId)>,
}

impl Watchpoints {
    pub fn set(
        &mut self,
        id: i32,
        condition: Condition,
        nodes: Vec<String>,
        scopes: Vec<String>,
        held: &Held,
    ) {
        let scope = |name: String| if name.is_empty() { name } else { name + "/" };
        let scopes = scopes.into_iter().map(scope).collect();
        let mut watchpoint =
            Watchpoint { condition, nodes: HashMap::new(), unknown: nodes, scopes };
        watchpoint.resolve(held);
        self.all.insert(id, watchpoint);
    }

    pub fn remove(&mut self, id: i32) {
        self.all.remove(&id);
    }

    /// Looks again for the nodes that were unknown.
    pub fn resolve(&mut self, held: &Held) {
        self.all.values_mut().for_each(|watchpoint| watchpoint.resolve(held));
    }

    /// Another graph has taken this number, and its nodes must be found by their names.
    pub fn unresolve(&mut self, graph: usize) {
        for Watchpoint { nodes, unknown, .. } in self.all.values_mut() {
            unknown.extend(nodes.extract_if(|node, _| node.0 == graph).map(|it| it.1));
        }
    }

    pub fn forget_hits(&mut self) {
        self.told.clear();
    }

    /// The nodes of a graph that must not stay inside a fusion.
    pub fn singled_out(&self, graph: usize) -> HashSet<usize> {
        let all = self.all.values().filter(|it| !it.condition.is_about_initialization());
        let nodes = all.flat_map(|it| it.nodes.keys().filter(|&&node| it.singles_out(node)));
        nodes.filter(|node| node.0 == graph).map(|node| node.1).collect()
    }

    pub fn is_any_due(&self, held: &Held, graph: usize, seen: &Observed) -> bool {
        self.all.values().any(|watchpoint| watchpoint.is_due(held, graph, seen))
    }

    /// `live` has those of the values that are in the run's own memory, held or not.
    pub fn check(
        &mut self,
        held: &Held,
        graph: usize,
        seen: &[Observed],
        live: &[(ValueId, TensorRef<'_>)],
        hits: &mut Vec<Hit>,
    ) {
        let Self { all, told } = self;
        let values = &held.graphs[graph];
        for seen @ Observed { value, order, role, lineage } in seen {
            let (node, at) = ((graph, value.node.0), Point { order: *order, ..held.at });
            let is_meant = lineage.is_some_and(|it| it.is_meant);
            let due = Vec::from_iter(all.iter().filter(|(_, it)| it.is_due(held, graph, seen)));
            if due.is_empty() {
                continue;
            }
            let live = live.iter().find(|it| it.0 == *value).map(|it| it.1);
            let is_replaced = matches!(role, Role::Weight { .. }) && values.is_updated(node.1);
            let copy = live.is_none().then(|| values.value(*value, is_replaced).ok()).flatten();
            let Some(tensor) = live.or(copy.as_ref().map(|it| it.0.as_ref())) else { continue };
            let conditions = || due.iter().map(|(_, it)| &it.condition);
            if conditions().all(Condition::is_about_non_finite) && is_finite(tensor).unwrap_or(true)
            {
                continue;
            }
            let previous =
                conditions().any(Condition::is_about_change).then(|| values.value(*value, true));
            let previous = previous.and_then(Result::ok);
            let previous = previous.as_ref().map(|it| it.0.as_ref());
            let Ok(statistics) = Condition::gather(conditions(), tensor, previous) else {
                continue;
            };

            for &(&id, watchpoint) in &due {
                let condition = &watchpoint.condition;
                let hit = |value: ValueId, at, cause, verdict, summary| {
                    let name = |it: &ValueId| Name {
                        node: values.outline.names[it.node.0].clone(),
                        slot: it.output as u32,
                    };
                    let inputs =
                        values.outline.entries[value.node.0].inputs.iter().map(name).collect();
                    let mut tensor = name(&value);
                    if let Some(named) = watchpoint.nodes.get(&(graph, value.node.0)) {
                        tensor.node.clone_from(named);
                    }
                    Hit { watchpoint: id, at, tensor, inputs, cause, verdict, summary }
                };
                let traced = lineage.filter(|it| condition.is_hit_by(it.effect) && !is_meant);
                if let Some(Lineage { origin, order, is_received: false, .. }) = traced
                    && (held.dialect == Dialect::Extended
                        || watchpoint.covers((graph, origin.node.0), ""))
                    && told.insert((id, graph, origin))
                {
                    let summary = values.value(origin, false).ok().and_then(|(it, _)| {
                        Some(Summary::new(it.as_ref(), Statistics::of(it.as_ref()).ok()?))
                    });
                    let at = Point { order, ..at };
                    hits.push(hit(origin, at, Cause::Origin, Verdict::Traced, summary));
                }
                // Such as a NaN that may yet be masked.
                let is_harmless = lineage.is_some() && traced.is_none();
                if condition.is_about_non_finite() && is_harmless && !watchpoint.singles_out(node) {
                    continue;
                }
                // A value has no previous one in its first step, which is no reason to stop.
                let is_first = condition.is_about_change() && previous.is_none();
                let is_told =
                    condition.is_about_non_finite() && told.contains(&(id, graph, *value));
                if is_told || *role == Role::Escape || is_first && *role != Role::Parameter {
                    continue;
                }
                // Our own server passes over masks.
                let non_finite = statistics.non_finite();
                let looks_meant =
                    non_finite == NonFinite::NEGATIVE && lineage.is_none_or(|it| it.may_be_mask);
                let is_excused = (is_meant || looks_meant) && held.dialect == Dialect::Extended
                    || *role == Role::Aside && !watchpoint.singles_out(node);
                let is_untestable =
                    non_finite.any() && !condition.is_about_non_finite() || is_first;
                let verdict = if is_untestable && !is_excused {
                    Verdict::Untestable { non_finite, lacks_previous: is_first }
                } else if condition.is_hit(&statistics) {
                    Verdict::Tested
                } else {
                    continue;
                };
                let is_passed_on = match lineage {
                    Some(lineage) => lineage.origin != *value || lineage.is_received,
                    None => !at.is_inside_a_step() && non_finite.any(),
                };
                let cause = if is_passed_on { Cause::PassedOn } else { Cause::Unknown };
                let summary = Some(Summary::new(tensor, statistics.clone()));
                hits.push(hit(*value, at, cause, verdict, summary));
            }
        }
    }
}
