//! Cuts a data-parallel function at its all-reduces, for a job that takes those means itself.
//!
//! One half gives their operands for a batch, and the other makes the updates from their results.

use rankwise_collectives::ReduceOp;
use rankwise_devices::DType;

use super::uniform;
use crate::graph::definition::{Definition, Function};
use crate::graph::operation::{Collective, Operation};
use crate::{Node, Result, ValueId, WORLD};

/// An all-reduce that was cut out.
#[derive(Debug)]
pub struct Mean {
    pub operand: ValueId,
    /// The name of the input that stands for its result.
    pub input: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

/// Two functions that have been added to a graph.
#[derive(Debug)]
pub struct Split {
    /// Its outputs are those that depend on the batch, and then the means' operands.
    pub batch: usize,
    /// It has the other outputs, and all updates.
    pub update: usize,
    pub means: Vec<Mean>,
}

pub fn split(graph: &mut Definition, name: &str) -> Result<Split> {
    let function = graph.functions[graph.function(name)?].clone();
    let is_needed = graph.ancestors(function.roots());
    let is_uniform = uniform::nodes(graph, WORLD, |_| true);
    for &(parameter, value) in &function.updates {
        if !is_uniform[value.node.0] {
            let reason = "it is updated from a rank's own batch, so the replicas would differ; update it from an all_reduce(Avg)";
            return Err(graph.node(parameter).error(reason.to_owned()));
        }
    }

    // Other functions may share these nodes, so what follows an all-reduce is copied.
    let (old, mut means) = (graph.nodes.len(), Vec::new());
    let mut copies = vec![None; old];
    let moved = |copies: &[Option<_>], id: ValueId| {
        copies[id.node.0].map_or(id, |node| ValueId { node, ..id })
    };
    for id in (0..old).filter(|&id| is_needed[id]) {
        let node = graph.nodes[id].clone();
        let follows = node.inputs.iter().any(|input| copies[input.node.0].is_some());
        if let Some(reason) = objection(&node, follows, is_uniform[id]) {
            return Err(node.error(reason.to_owned()));
        }
        let copy = if node.is_collective() {
            let fact = &node.outputs[0];
            let known = fact.dtype().ok().filter(|it| it.is_float()).zip(fact.fixed_shape());
            let (dtype, shape) = known.ok_or_else(|| {
                node.error(format!("an elastic job averages floats of a fixed shape, not {fact}"))
            })?;
            let (label, location) =
                (Some(format!("elastic/mean{}", graph.nodes.len())), node.location.clone());
            let copy = Node { label, location, ..Node::draft(Operation::Input(fact.clone())) };
            means.push(Mean { operand: node.inputs[0], input: copy.name(), dtype, shape });
            copy
        } else if follows {
            let inputs = node.inputs.iter().map(|&input| moved(&copies, input)).collect();
            Node { inputs, label: None, ..node }
        } else {
            continue;
        };
        copies[id] = Some(graph.push(copy)?);
    }

    let outputs = function.output_names.iter().cloned();
    let outputs = outputs.zip(function.outputs.iter().copied());
    let (shared, mut own): (Vec<_>, Vec<_>) = outputs.partition(|it| is_uniform[it.1.node.0]);
    own.extend(means.iter().map(|it| (it.input.clone(), it.operand)));
    let updates = function.updates.iter().map(|&(id, value)| (id, moved(&copies, value))).collect();
    let batch = graph.functions.len();
    for (half, outputs, updates) in [("batch", own, Vec::new()), ("update", shared, updates)] {
        graph.define(Function {
            name: format!("{name}/{half}#{batch}"),
            output_names: outputs.iter().map(|it| it.0.clone()).collect(),
            outputs: outputs.iter().map(|it| moved(&copies, it.1)).collect(),
            updates,
        })?;
    }
    Ok(Split { batch, update: batch + 1, means })
}

/// `follows` says whether the node is made from an all-reduce.
fn objection(node: &Node, follows: bool, is_uniform: bool) -> Option<&'static str> {
    Some(match &node.operation {
        Operation::Rank(..) | Operation::Ranks(..) => {
            "an elastic job's ranks change, so its step can't depend on them"
        }
        Operation::Collective { kind: Collective::AllReduce(ReduceOp::Avg), group }
            if group == WORLD =>
        {
            follows.then_some(
                "it follows another all-reduce, but an elastic step has one round of them",
            )?
        }
        Operation::Collective { .. } => {
            "an elastic step's only collective is all_reduce(Avg) in the world, of a mean over the batch"
        }
        _ if follows && !is_uniform => {
            "it reads both a rank's own batch and an all-reduce, whose result comes after all batches"
        }
        _ => return None,
    })
}
