//! Reverse-mode differentiation, which adds ordinary nodes to the graph.

mod elementwise;
mod pull;
mod structure;

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};

use self::pull::Pull;
use crate::graph::definition::Definition;
use crate::graph::operation::Operation;
use crate::{Error, Operand, Result, Value, ValueId};

impl Value {
    /// The gradient of this number with respect to each of `values`.
    ///
    /// One that it doesn't depend on gets zeros. Gradients can be differentiated again. Their
    /// nodes are in the scope `gradients`, and have the locations of the nodes that they are for.
    ///
    /// Nothing flows through [`stop_gradient`](Self::stop_gradient), integers or comparisons. In a
    /// tie, a maximum along an axis shares the gradient evenly, and `maximum` gives it to its first
    /// operand. A frozen engine may compute the inputs of the trained layers, since no gradient has
    /// to pass through it. Minima, maxima and products over ranks have no gradient.
    ///
    /// # Errors
    /// Unless this is one float and `values` are floats, or if the way between them leads through
    /// a node that has no gradient, such as an engine.
    #[track_caller]
    pub fn gradients(&self, values: &[impl Borrow<Value>]) -> Result<Vec<Value>> {
        let graph = self.graph();
        let sources = values.iter().map(|value| graph.own(value.borrow()));
        let (objective, sources) = (self.id()?, sources.collect::<Result<Vec<_>>>()?);
        let forward = graph.definition();
        check(&forward, objective, &sources)?;
        let varying = varying(&forward, &sources);

        let _scope = graph.enter("gradients".into(), None);
        let mut totals = HashMap::from([(objective, 1.0.beside(self).broadcast_like(self))]);
        for node in forward.nodes[..=objective.node.0].iter().rev() {
            let mut outputs =
                (0..node.outputs.len()).map(|output| ValueId { node: node.id, output });
            let Some(gradient) = outputs.find_map(|id| totals.get(&id)).cloned() else { continue };
            let scope = format!("gradients/{}", node.scope).trim_end_matches('/').to_owned();
            let _scope = graph.enter(scope, Some(node.location.clone()));
            let inputs = Vec::from_iter(node.inputs.iter().map(|&input| graph.value_of(input)));
            let output = graph.value_of(node.id.into());
            for (operand, input) in node.inputs.iter().enumerate() {
                if !(varying.contains(input) && passes(&node.operation, operand)) {
                    continue;
                }
                let pull = Pull { inputs: &inputs, output: &output, gradient: &gradient, operand };
                let part = structure::pull(&node.operation, &pull);
                if let Some(part) = part.map_err(|reason| node.error(reason))? {
                    let total = totals.remove(input).map_or(part.clone(), |total| total + part);
                    totals.insert(*input, total);
                }
            }
        }

        let mut gradients = Vec::new();
        for (id, value) in sources.iter().zip(values) {
            let gradient = match totals.get(id) {
                Some(total) => total.clone(),
                None => 0.0.beside(value.borrow()).broadcast_like(value.borrow()),
            };
            gradient.id()?;
            gradients.push(gradient);
        }
        Ok(gradients)
    }
}

fn check(graph: &Definition, objective: ValueId, sources: &[ValueId]) -> Result<()> {
    let refuse = |id: ValueId, what: &str| {
        let (name, fact) = (graph.node(id.node).name(), graph.fact(id));
        Err(Error::Argument(format!("a gradient is {what}, but {name} is {fact}")))
    };
    let fact = graph.fact(objective);
    let is_one = fact.fixed_shape().is_some_and(|shape| shape.iter().all(|&size| size == 1));
    if !(is_one && fact.is_float()) {
        return refuse(objective, "that of one float");
    }
    match sources.iter().find(|&&source| !graph.fact(source).is_float()) {
        Some(&source) => refuse(source, "with respect to floats"),
        None => Ok(()),
    }
}

fn passes(operation: &Operation, operand: usize) -> bool {
    operation.reads(operand) && !matches!(operation, Operation::StopGradient)
}

/// The floats that change when `sources` do.
fn varying(graph: &Definition, sources: &[ValueId]) -> HashSet<ValueId> {
    let mut varying: HashSet<ValueId> = sources.iter().copied().collect();
    for node in &graph.nodes {
        let mut inputs = node.inputs.iter().enumerate();
        if inputs.any(|(at, input)| varying.contains(input) && passes(&node.operation, at)) {
            let floats = (0..node.outputs.len()).filter(|&at| node.outputs[at].is_float());
            varying.extend(floats.map(|output| ValueId { node: node.id, output }));
        }
    }
    varying
}
