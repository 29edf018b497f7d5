//! Watches the nodes of a session.

use std::collections::HashMap;

use rankwise_collectives::warn;
use rankwise_devices::{Device, Tensor, TensorRef};
use rankwise_runtime::{Event, Node, NodeId, Seen, Step, Stop};

use crate::condition::Condition;
use crate::error::Error;
use crate::numbers::NonFinite;
use crate::origin::{Source, Taint};
use crate::rule::{Rule, first_hit, first_passed};
use crate::stop::{Candidate, Stopper};

#[derive(Debug)]
pub(crate) struct GraphWatch {
    stopper: Stopper,
    has_thresholds: bool,
    /// Of all nodes. Empty before the first step.
    names: Vec<String>,
    step: u64,
    function: String,
    order: Vec<NodeId>,
    /// The parameters whose change is watched, as they were at the start of the step.
    previous: HashMap<NodeId, Tensor>,
}

impl GraphWatch {
    pub fn new(stopper: Stopper) -> Self {
        let has_thresholds = stopper.rules.iter().any(|rule| !rule.condition.is_about_non_finite());
        let (names, function, order, previous) = Default::default();
        Self { stopper, has_thresholds, names, step: 0, function, order, previous }
    }

    pub fn needs_tracer(&self) -> bool {
        self.stopper.rules.iter().any(|rule| rule.condition.is_about_non_finite())
    }

    pub fn seeks_infinities(&self) -> bool {
        self.stopper.rules.iter().any(|rule| rule.condition.is_hit_by(NonFinite::NEGATIVE))
    }

    pub fn has_thresholds(&self) -> bool {
        self.has_thresholds
    }

    pub fn step_started(&mut self, step: &mut Step<'_>) -> Result<(), Error> {
        if self.names.is_empty() {
            self.prepare(step)?;
        }
        self.step += 1;
        if self.function != step.function() {
            (self.function, self.order) = (step.function().into(), step.order().to_vec());
        }
        self.stopper.stop_if_claimed(self.step)?;
        for &(parameter, _) in step.updates().iter().filter(|_| self.has_thresholds) {
            let Some(tensor) = step.tensor(parameter) else { continue };
            if !self.rules(parameter, tensor, |it| it.condition.is_about_change()).is_empty() {
                self.previous.insert(parameter, tensor.to_tensor(&Device::cpu())?);
            }
        }
        Ok(())
    }

    fn prepare(&mut self, step: &mut Step<'_>) -> Result<(), Error> {
        self.names = step.nodes().iter().map(Node::name).collect();
        for rule in &self.stopper.rules {
            let covered = step.nodes().iter().filter(|node| rule.covers(&self.names[node.id().0]));
            if !covered.clone().any(|it| it.is_parameter() || !is_for_parameters(rule)) {
                let what = if is_for_parameters(rule) { "parameter" } else { "node" };
                warn(format_args!("the watch {:?} covers no {what} of this graph", rule.text));
            }
            covered
                .filter(|it| rule.names(&self.names[it.id().0]))
                .for_each(|it| step.watch(it.id()));
        }
        for node in step.nodes().iter().filter(|node| node.is_parameter()) {
            let Some(tensor) = step.tensor(node.id()) else { continue };
            self.check(node, tensor, None, |rule| rule.condition.is_about_initialization())?;
        }
        Ok(())
    }

    /// Stops for the first of `taints` that a rule is about.
    pub fn tainted(&self, event: &Event<'_>, taints: &[Taint]) -> Result<(), Error> {
        let hits = taints.iter().filter(|taint| !taint.is_mask()).filter_map(|taint| {
            let nodes = [taint.value.node, taint.origin.value.node].into_iter().chain(taint.escape);
            let rule = self.stopper.rules.iter().find(|rule| {
                rule.condition.is_hit_by(taint.effect())
                    && nodes.clone().any(|node| rule.covers(&self.names[node.0]))
            });
            Some((taint, rule?))
        });
        let first = hits.min_by_key(|(it, _)| (it.origin.source, self.place(it.origin.value.node)));
        let Some((taint, rule)) = first else { return Ok(()) };
        let origin = &taint.origin;
        let mut candidate = self.suspect(&event.graph()[origin.value.node.0]);
        for operand in &origin.operands {
            let name = self.names[operand.value.node.0].clone();
            candidate.add(
                name,
                operand.element_type.to_string(),
                &operand.shape,
                operand.copy.clone(),
            );
        }
        let numbers =
            origin.numbers.iter().map(|it| (self.names[it.0.0].clone(), it.1.to_string()));
        candidate.finding.numbers = numbers.collect();
        Err(self.stopper.stop(candidate.because(rule, self.describe(event.graph(), taint))))
    }

    fn describe(&self, graph: &[Node], taint: &Taint) -> String {
        let (what, name) = (taint.origin.non_finite.name(), |node: NodeId| &self.names[node.0]);
        let cause = match taint.origin.source {
            Source::Made | Source::Benign => format!("made {what} from finite inputs"),
            Source::MadeOfMask(mask) => format!("made a NaN from the infinities of {}", name(mask)),
            Source::Received => format!(
                "gave {what} although this rank's share was finite: either the reduction \
                 overflowed, or it came from a rank that has found nothing"
            ),
            Source::Given | Source::Mask => match graph[taint.origin.value.node.0].kind() {
                "input" | "scalar" => format!("was fed {what}"),
                _ => format!("held {what} when the step began"),
            },
        };
        match (taint.nan_at, taint.escape.filter(|_| !taint.non_finite.nan)) {
            (Some(node), _) => format!("{cause}, which became a NaN in {}", name(node)),
            (None, Some(node)) => format!("{cause}, which was about to enter {}", name(node)),
            (None, None) => cause,
        }
    }

    /// Checks the thresholds on what a node has computed or been fed, inside a fusion too.
    pub fn after(&self, event: &Event<'_>) -> Result<(), Stop> {
        let is_output = |node: &Node| {
            event.outputs().iter().flat_map(|it| it.values).any(|it| it.node == node.id())
        };
        let is_covered = |node: &Node| {
            let mut thresholds = self.stopper.rules.iter().filter(|rule| is_for_values(rule));
            thresholds.any(|rule| rule.covers(&self.names[node.id().0]))
        };
        if !(event.is_fused() && event.nodes().iter().any(|it| !is_output(it) && is_covered(it))) {
            return self.check_outputs(event);
        }
        let mut outcome = Ok(());
        event.replay(|operation| {
            let is_inner =
                |it: &Seen<'_>| event.outputs().iter().all(|out| out.memory != it.memory);
            if outcome.is_ok() {
                outcome = match operation.outputs() {
                    [inner] if is_inner(inner) => self.check_inner(event, inner),
                    _ => self.check_outputs(operation),
                };
            }
        })?;
        outcome
    }

    fn check_outputs(&self, event: &Event<'_>) -> Result<(), Stop> {
        for output in event.outputs() {
            for node in output.values.iter().map(|value| &event.graph()[value.node.0]) {
                let is_shown = !event.is_passive() || node.kind() == "input";
                self.check(node, output.tensor, None, |rule| {
                    // What a view shows may have been computed outside the scope.
                    let is_in_scope = rule.target.is_some() && !node.inputs().is_empty();
                    let is_named = rule.names(&self.names[node.id().0]);
                    is_for_values(rule)
                        && !node.is_parameter()
                        && (is_shown || is_in_scope || is_named)
                })?;
            }
        }
        Ok(())
    }

    /// A NaN or an infinity that the fusion selects away is passed over, and the rest is measured.
    fn check_inner(&self, fusion: &Event<'_>, inner: &Seen<'_>) -> Result<(), Stop> {
        for node in inner.values.iter().map(|value| &fusion.graph()[value.node.0]) {
            let rules = self.rules(node.id(), inner.tensor, is_for_values);
            if rules.is_empty() {
                continue;
            }
            let statistics =
                Condition::gather(rules.iter().map(|it| &it.condition), inner.tensor, None)?;
            let found = statistics.non_finite();
            if found.nan || found.positive {
                let makers = fusion.non_finite_makers()?;
                if makers.iter().any(|it| it.0.id() == inner.maker) {
                    self.check(node, inner.tensor, None, is_for_values)?;
                }
            }
            if let Some((rule, cause)) = first_passed(&rules, &statistics) {
                return Err(self.stop_at(node, inner.tensor, None, rule, cause).into());
            }
        }
        Ok(())
    }

    pub fn step_ended(&mut self, step: &Step<'_>, has_failed: bool) -> Result<(), Error> {
        let previous = std::mem::take(&mut self.previous);
        if has_failed {
            return self.stopper.verdict().map_or(Ok(()), Err);
        }
        for &(parameter, _) in step.updates().iter().filter(|_| self.has_thresholds) {
            let Some(tensor) = step.tensor(parameter) else { continue };
            let (node, previous) = (&step.nodes()[parameter.0], previous.get(&parameter));
            let previous = previous.map(Tensor::as_ref);
            self.check(node, tensor, previous, |rule| !rule.condition.is_about_initialization())?;
        }
        Ok(())
    }

    fn rules(
        &self,
        node: NodeId,
        tensor: TensorRef<'_>,
        is_due: impl Fn(&Rule) -> bool,
    ) -> Vec<&Rule> {
        let applies = |rule: &&Rule| is_due(rule) && rule.measures(&self.names[node.0], tensor);
        self.stopper.rules.iter().filter(applies).collect()
    }

    fn check(
        &self,
        node: &Node,
        tensor: TensorRef<'_>,
        previous: Option<TensorRef<'_>>,
        is_due: impl Fn(&Rule) -> bool,
    ) -> Result<(), Error> {
        let rules = self.rules(node.id(), tensor, is_due);
        let Some((rule, cause)) = first_hit(&rules, tensor, previous)? else { return Ok(()) };
        Err(self.stop_at(node, tensor, previous, rule, cause))
    }

    fn stop_at(
        &self,
        node: &Node,
        tensor: TensorRef<'_>,
        previous: Option<TensorRef<'_>>,
        rule: &Rule,
        cause: String,
    ) -> Error {
        let (mut candidate, name) = (self.suspect(node), node.name());
        if node.is_parameter() {
            // After every node of the step.
            candidate.place = (self.names.len() + 1 + node.id().0) as u64;
        }
        candidate.add_copy(name.clone(), tensor, self.stopper.limit);
        if let Some(previous) = previous {
            candidate.add_copy(format!("{name} before"), previous, self.stopper.limit);
        }
        self.stopper.stop(candidate.because(rule, cause))
    }

    /// By the order before fusion, which doesn't depend on a rank's shapes.
    fn place(&self, node: NodeId) -> u64 {
        self.order.iter().position(|&it| it == node).map_or(0, |place| place as u64 + 1)
    }

    fn suspect(&self, node: &Node) -> Candidate {
        let at = node.location();
        let at = (&*at.file, at.line, at.column);
        let mut candidate =
            Candidate::new(self.step, self.place(node.id()), node.name(), node.kind(), at);
        candidate.finding.function.clone_from(&self.function);
        candidate
    }
}

fn is_for_parameters(rule: &Rule) -> bool {
    rule.condition.is_about_change() || rule.condition.is_about_initialization()
}

/// Whether it is a threshold on what nodes compute.
fn is_for_values(rule: &Rule) -> bool {
    !(is_for_parameters(rule) || rule.condition.is_about_non_finite())
}
