//! Follows each NaN and infinity of a step from the node that made it.
//!
//! While all is finite, this reads each kernel's outputs once and does nothing else. An output
//! that is not finite has its fusion replayed, and every value on the way gets a *taint*: that of
//! its worst input, or a new one if the inputs were finite. A fusion that can absorb what it makes,
//! and a kernel whose output has a mask, are asked element by element whether they made anything.

use std::collections::{HashMap, HashSet};
use std::iter::successors;
use std::sync::Arc;

use rankwise_devices::Device;
use rankwise_runtime::{
    Collective, Event, Node, NodeId, ReduceOp, Result, Scalar, Seen, Step, ValueId,
};

use super::taint::{Operand, Origin, Source, Taint, value_of};
use crate::numbers::{NonFinite, find_non_finite, is_finite};

/// Tells memory apart across the plans of a step.
type Place = (usize, NodeId);

#[derive(Debug, Default)]
pub(crate) struct Tracer {
    /// How many bytes of operands may be copied in a step, and how many of those are left.
    limit: usize,
    room: usize,
    /// Benign origins have as much again, so that they take none from a likelier fault.
    room_for_benign: usize,
    order: u64,
    updates: Vec<(NodeId, ValueId)>,
    /// Each value that an update takes whole, itself or through views, with the parameter.
    carriers: HashMap<ValueId, NodeId>,
    taints: HashMap<Place, Taint>,
    /// For a value that an earlier plan of the step has left.
    by_node: HashMap<NodeId, Taint>,
    /// The nodes whose infinities have done no harm in a step.
    benign: HashSet<NodeId>,
    /// Whether to look for the infinities that a fusion absorbs, as well as for the NaNs.
    seeks_infinities: bool,
}

/// What [`Event::non_finite_makers`] gives.
type Makers<'a> = [(&'a Node, bool)];

impl Tracer {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn begin(&mut self, step: &Step<'_>, seeks_infinities: bool) {
        self.seeks_infinities = seeks_infinities;
        (self.room, self.room_for_benign, self.order) = (self.limit, self.limit, 0);
        if self.updates != step.updates() {
            self.updates = step.updates().to_vec();
            self.carriers.clear();
            for &(parameter, new) in &self.updates {
                let chain = successors(Some(new), |&value| viewed(step.nodes(), value));
                self.carriers.extend(chain.map(|value| (value, parameter)));
            }
        }
        self.taints.clear();
        self.by_node.clear();
    }

    /// Its infinities did no harm.
    pub fn step_succeeded(&mut self) {
        let made = self.taints.values().filter(|it| it.origin.source == Source::Made);
        self.benign.extend(made.map(|taint| taint.origin.value.node));
        self.taints.clear();
        self.by_node.clear();
    }

    /// What a collective is about to spread.
    pub fn before(&mut self, event: &Event<'_>) -> Result<Vec<Taint>> {
        let (node, mut found) = (event.node(), Vec::new());
        for input in event.inputs().iter().filter(|_| node.is_collective()) {
            if self.taints.is_empty() && !is_source(&event.graph()[input.maker.0]) {
                continue;
            }
            let taint = self.taint_of(event, input)?.filter(|it| it.non_finite.nan || sums(node));
            found.extend(taint.map(|taint| Taint { escape: Some(node.id()), ..taint }));
        }
        Ok(found)
    }

    /// The outputs that are not finite, and the values inside a fusion that it has absorbed.
    #[inline]
    pub fn after(&mut self, event: &Event<'_>) -> Result<Vec<Taint>> {
        self.order += 1;
        if event.is_passive() {
            return Ok(Vec::new());
        }
        for output in event.outputs() {
            if !is_finite(output.tensor)? {
                return self.trace(event, &event.non_finite_makers()?);
            }
        }
        if event.can_absorb(self.seeks_infinities) {
            let makers = event.non_finite_makers()?;
            if makers.iter().any(|&(_, is_nan)| is_nan || self.seeks_infinities) {
                return self.trace(event, &makers);
            }
        }
        Ok(Vec::new())
    }

    #[cold]
    fn trace(&mut self, event: &Event<'_>, makers: &Makers<'_>) -> Result<Vec<Taint>> {
        let mut inner = Vec::new();
        if !(makers.is_empty() && self.pass_masks_on(event)?) {
            let mut outcome = Ok(());
            event.replay(|operation| {
                if outcome.is_ok() {
                    outcome = self.follow(operation, makers);
                }
                if makers.iter().any(|it| it.0.id() == operation.node().id()) {
                    let taint = |output| self.taints.get(&place(output)).cloned();
                    inner.extend(operation.outputs().iter().filter_map(taint));
                }
            })?;
            outcome?;
        }
        let mut found = Vec::new();
        for output in event.outputs() {
            let Some(mut taint) = self.taint_of(event, output)? else { continue };
            for node in output.values.iter().map(|value| value.node).chain([output.maker]) {
                self.by_node.insert(node, taint.clone());
            }
            // A parameter may keep an infinity of its own or a constant one, as a running maximum does.
            let is_fed =
                matches!(event.graph()[taint.origin.value.node.0].kind(), "input" | "scalar");
            taint.escape = self.target(event, output).filter(|_| is_fed || !taint.is_mask());
            found.push(taint);
        }
        for mut taint in inner {
            // It may have made an infinity that counts, beside a NaN that is selected away.
            let made_nan = makers.iter().any(|it| it.1 && it.0.id() == taint.value.node);
            taint.non_finite.nan &= made_nan;
            let is_told = |told: &Taint| {
                Arc::ptr_eq(&told.origin, &taint.origin) && (told.non_finite.nan || !made_nan)
            };
            if !found.iter().any(is_told) {
                found.push(taint);
            }
        }
        Ok(found)
    }

    /// Spares the replay of a kernel that has made nothing, if all that it has read of the kind is
    /// masks. Returns whether that was so.
    fn pass_masks_on(&mut self, event: &Event<'_>) -> Result<bool> {
        let mut causes = self.number_taints(event);
        for input in event.inputs().iter().filter(|_| event.is_fused()) {
            causes.extend(self.taint_of(event, input)?);
        }
        let first = causes.iter().min_by_key(|cause| cause.origin.order);
        let Some(mask) = first.filter(|_| event.is_fused() && causes.iter().all(Taint::is_mask))
        else {
            return Ok(false);
        };
        // Which of the masks enters a parameter matters, and only a replay tells.
        if event.outputs().iter().any(|output| self.target(event, output).is_some()) {
            return Ok(false);
        }
        for output in event.outputs() {
            let (value, non_finite) = (value_of(output), find_non_finite(output.tensor)?);
            if non_finite.any() {
                self.taints.insert(place(output), Taint { value, non_finite, ..mask.clone() });
            }
        }
        Ok(true)
    }

    /// The parameter that all of an output's elements are about to enter.
    fn target(&self, event: &Event<'_>, output: &Seen<'_>) -> Option<NodeId> {
        if !output.values.is_empty() {
            return output.values.iter().find_map(|value| self.carriers.get(value)).copied();
        }
        // A temporary of the parameter's size is the new value's copy, or the memory behind it.
        let parameter = *self.carriers.get(&output.maker.into())?;
        let shape = event.graph()[parameter.0].outputs()[0].fixed_shape()?;
        (output.tensor.layout().len() == shape.iter().product::<usize>()).then_some(parameter)
    }

    /// Taints the outputs of a single operation.
    fn follow(&mut self, event: &Event<'_>, makers: &Makers<'_>) -> Result<()> {
        for output in event.outputs() {
            let (non_finite, node) = (find_non_finite(output.tensor)?, event.node());
            if !non_finite.any() {
                continue;
            }
            let mut causes = self.number_taints(event);
            for input in event.inputs() {
                causes.extend(self.taint_of(event, input)?);
            }
            // The exponential of a negative infinity is 0, so that explains nothing.
            causes.retain(|cause| cause.non_finite != NonFinite::NEGATIVE || node.kind() != "exp");
            // An overflow beside a mask is no part of it.
            if makers.iter().any(|&(maker, is_nan)| !is_nan && maker.id() == node.id()) {
                causes.retain(|cause| !cause.is_mask());
            }
            let worst = causes.into_iter().min_by_key(|cause| {
                (cause.non_finite.nan != non_finite.nan, cause.origin.source, cause.origin.order)
            });
            let value = value_of(output);
            let source = match worst {
                Some(mask) if mask.is_mask() && non_finite.nan => {
                    Source::MadeOfMask(mask.origin.value.node)
                }
                Some(cause) => {
                    let is_first_nan = non_finite.nan && !cause.non_finite.nan;
                    let nan_at = if is_first_nan { Some(node.id()) } else { cause.nan_at };
                    self.taints.insert(place(output), Taint { value, non_finite, nan_at, ..cause });
                    continue;
                }
                None if node.is_collective() => Source::Received,
                None if !non_finite.nan
                    && (node.kind() == "log" || self.benign.contains(&value.node)) =>
                {
                    Source::Benign
                }
                None => Source::Made,
            };
            let numbers = event.numbers().iter().map(|(node, it)| (node.id(), *it)).collect();
            let taint =
                self.originate(value, source, non_finite, (event.inputs(), Some(output)), numbers);
            self.taints.insert(place(output), taint);
        }
        Ok(())
    }

    /// Inputs and parameters are looked at only here, once something made of them is not finite.
    fn taint_of(&mut self, event: &Event<'_>, seen: &Seen<'_>) -> Result<Option<Taint>> {
        let non_finite = find_non_finite(seen.tensor)?;
        if !non_finite.any() {
            return Ok(None);
        }
        if let Some(known) = self.taints.get(&place(seen)).or(self.by_node.get(&seen.maker)) {
            return Ok(Some(Taint { value: value_of(seen), non_finite, ..known.clone() }));
        }
        let source = given(&event.graph()[seen.maker.0], non_finite);
        let shown = if source == Source::Mask { &[][..] } else { std::slice::from_ref(seen) };
        let taint =
            self.originate(seen.maker.into(), source, non_finite, (shown, None), Vec::new());
        self.taints.insert(place(seen), taint.clone());
        Ok(Some(taint))
    }

    fn number_taints(&mut self, event: &Event<'_>) -> Vec<Taint> {
        let taint = |(node, number): (&Node, Scalar)| {
            let Scalar::Float(float) = number else { return None };
            let (non_finite, id) =
                (Some(NonFinite::of(float)).filter(|non_finite| non_finite.any())?, node.id());
            Some(self.originate(
                id.into(),
                given(node, non_finite),
                non_finite,
                (&[], None),
                vec![(id, number)],
            ))
        };
        event.numbers().into_iter().filter_map(taint).collect()
    }

    fn originate(
        &mut self,
        value: ValueId,
        source: Source,
        non_finite: NonFinite,
        (inputs, output): (&[Seen<'_>], Option<&Seen<'_>>),
        numbers: Vec<(NodeId, Scalar)>,
    ) -> Taint {
        let room =
            if source == Source::Benign { &mut self.room_for_benign } else { &mut self.room };
        let mut operand = |seen: &Seen<'_>| {
            let (element_type, shape) = (seen.tensor.element_type(), seen.tensor.shape().to_vec());
            let bytes = element_type.bytes(seen.tensor.layout().len()).unwrap_or(usize::MAX);
            let copy = room.checked_sub(bytes).and_then(|left| {
                *room = left;
                seen.tensor.to_tensor(&Device::cpu()).ok()
            });
            Operand { value: value_of(seen), element_type, shape, copy }
        };
        let operands = inputs.iter().map(&mut operand).collect();
        let result = output.map(operand);
        let origin = Arc::new(Origin {
            value,
            source,
            non_finite,
            order: self.order,
            operands,
            result,
            numbers,
        });
        Taint { value, non_finite, origin, nan_at: None, escape: None }
    }
}

fn place(seen: &Seen<'_>) -> Place {
    (seen.memory, seen.maker)
}

/// The value of which this one shows every element, and computes none.
fn viewed(graph: &[Node], value: ValueId) -> Option<ValueId> {
    let node = &graph[value.node.0];
    let input = *node.inputs().first()?;
    let (from, to) = (&graph[input.node.0].outputs()[input.output], &node.outputs()[value.output]);
    let is_whole = match node.kind() {
        "reshape" | "broadcast" | "permute" | "transpose" | "squeeze" | "unsqueeze" => true,
        "stop_gradient" | "copy" => true,
        "cast" => from.element_type == to.element_type,
        "slice" | "sum_like" => to.fixed_shape().is_some_and(|it| from.fixed_shape() == Some(it)),
        _ => false,
    };
    is_whole.then_some(input)
}

fn is_source(node: &Node) -> bool {
    node.inputs().is_empty() && node.model().is_none()
}

fn given(node: &Node, non_finite: NonFinite) -> Source {
    let is_fixed = matches!(node.kind(), "constant" | "literal");
    if non_finite == NonFinite::NEGATIVE || is_fixed && !non_finite.nan {
        Source::Mask
    } else {
        Source::Given
    }
}

/// Whether a collective mixes the ranks' elements, so that an infinity spoils them all.
fn sums(collective: &Node) -> bool {
    match collective.collective() {
        Some(Collective::AllReduce(op) | Collective::ReduceScatter(op)) => {
            !matches!(op, ReduceOp::Max | ReduceOp::Min)
        }
        _ => false,
    }
}
