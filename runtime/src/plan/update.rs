//! The items, the place and the kernel of a [`ShardedUpdate`].
//!
//! Its item reads the gradient, each target's old value, and then the operands. The item is the new
//! weight, and this rank's shards of the new state follow it as further outputs.

use std::collections::HashMap;

use rankwise_collectives::ReduceOp;
use rankwise_devices::DType;
use rankwise_jit::{Error, Expr, Jit, Kernel, Program};

use super::builder::Builder;
use super::fuse::Unit;
use super::item::{Action, Argument, Flow, ItemId};
use super::shard::ShardedUpdate;
use crate::graph::definition::Definition;
use crate::graph::operation::Operation;
use crate::{Fault, ValueId};

/// What runs on each piece.
///
/// The step reads the gradient, then as many as `operands`, and then the targets' old values, unless it
/// replaces those. The kernel takes operands of one element as scalars, after `scalars`, and the
/// others as inputs, after the reduced gradient. It writes the step's writes.
#[derive(Debug)]
pub struct UpdateKernel {
    pub op: ReduceOp,
    pub kernel: Kernel,
    pub scalars: Vec<Argument>,
    pub operands: usize,
    /// Whether the run has nothing to do meanwhile. Its own thread then waits better than the group's.
    pub blocks: bool,
}

/// Adds the items, given those of the gradient, the targets and the operands.
pub fn lower(
    builder: &mut Builder<'_>,
    update: &ShardedUpdate,
    inputs: &[ItemId],
) -> Result<(), Fault> {
    let packed = |&input: &ItemId| builder.contiguous(input);
    let inputs = inputs.iter().map(packed).collect::<Result<Vec<_>, _>>()?;
    let first = builder.flow.items.len();
    for (index, (&old, &(_, value))) in inputs[1..].iter().zip(&update.targets).enumerate() {
        let (element_type, layout) = (builder.item(old).element_type, builder.layout(old));
        let (action, inputs) = match index {
            0 => (
                Action::Update { node: update.all_reduce, targets: update.targets.len() },
                &*inputs,
            ),
            _ => (Action::EngineOutput(index), &[first][..]),
        };
        let new = builder.push(action, inputs, element_type, layout.shape())?;
        builder.flow.items[new].values.push(value);
        builder.flow.updates.push((old, new));
    }
    Ok(())
}

/// The old values of an item's targets, if it is an update.
fn targets(flow: &Flow, id: ItemId) -> Option<&[ItemId]> {
    match flow.items[id].action {
        Action::Update { targets, .. } => Some(&flow.items[id].inputs[1..=targets]),
        _ => None,
    }
}

/// Holds each update back until the other readers of its weight have run, so that it can overwrite
/// that. Updates keep their order. Returns each new value that takes an old one's place.
pub fn hold_back(flow: &Flow, units: &mut Vec<Unit>) -> HashMap<ItemId, ItemId> {
    let (mut last_reader, mut update_reads) = (HashMap::new(), HashMap::<ItemId, usize>::new());
    for (number, unit) in units.iter().enumerate() {
        let inputs = unit.members.iter().flat_map(|&member| &flow.items[member].inputs);
        for storage in inputs.map(|&input| flow.storage(input)) {
            last_reader.insert(storage, number);
            if targets(flow, unit.members[0]).is_some() {
                *update_reads.entry(storage).or_default() += 1;
            }
        }
    }
    let (mut in_place, mut earliest, mut placed) = (HashMap::new(), 0, Vec::new());
    for (number, unit) in units.drain(..).enumerate() {
        let Some(old) = targets(flow, unit.members[0]) else {
            placed.push(((number, false), unit));
            continue;
        };
        earliest = earliest.max(number);
        // What an update reads in the background, itself included, can't be overwritten.
        if update_reads[&old[0]] == 1 {
            earliest = earliest.max(last_reader[&old[0]]);
            in_place.extend(unit.outputs.iter().copied().zip(old.iter().copied()));
        }
        placed.push(((earliest, true), unit));
    }
    placed.sort_by_key(|&(place, _)| place);
    units.extend(placed.into_iter().map(|(_, unit)| unit));
    in_place
}

/// The kernel for the item `id`, and the tensors that it reads apart from the targets.
pub fn compile(
    graph: &Definition,
    update: &ShardedUpdate,
    flow: &Flow,
    id: ItemId,
    jit: &Jit,
) -> Result<(UpdateKernel, Vec<ItemId>), Error> {
    let (inputs, targets) = (&flow.items[id].inputs, update.targets.len());
    let dtype = |value: ValueId| graph.fact(value).dtype().unwrap_or(DType::U8);
    let (mut reads, mut scalars, mut stored) = (vec![inputs[0]], Vec::new(), Vec::new());
    let gradient = update.all_reduce.into();
    let mut expressions = HashMap::from([(gradient, Expr::input(0, dtype(gradient)))]);
    for (&operand, &item) in update.operands.iter().zip(&inputs[1 + targets..]) {
        let expression = match flow.items[item].action {
            Action::Number(Argument::Literal(it)) => Expr::constant(it.scalar(), dtype(operand)),
            Action::Number(argument) => {
                scalars.push(argument);
                Expr::scalar(scalars.len() - 1, dtype(operand))
            }
            _ => {
                stored.push((operand, item));
                continue;
            }
        };
        expressions.insert(operand, expression);
    }
    let (mut next_scalar, mut next_input) = (scalars.len(), 1);
    let take = |next: &mut usize| std::mem::replace(next, *next + 1);
    for (operand, item) in stored {
        let expression = match flow.items[item].layout.len() {
            1 => Expr::scalar(take(&mut next_scalar), dtype(operand)),
            _ => Expr::input(take(&mut next_input), dtype(operand)),
        };
        expressions.insert(operand, expression);
        reads.push(item);
    }
    let body = || update.body.iter().map(|&node| graph.node(node));
    let mut places = Vec::new();
    for old in update.targets.iter().map(|&(parameter, _)| ValueId::from(parameter)) {
        let place = body().any(|node| node.inputs.contains(&old)).then(|| take(&mut next_input));
        expressions.extend(place.map(|place| (old, Expr::input(place, dtype(old)))));
        places.push(place);
    }
    for node in body() {
        let operands = Vec::from_iter(node.inputs.iter().map(|input| expressions[input].clone()));
        let expression = match node.operation {
            Operation::Elementwise(op) => Expr::apply(op, &operands),
            Operation::Power(exponent) => operands[0].pow_const(exponent.get()),
            Operation::Cast(to) if to != operands[0].dtype() => operands[0].cast(to),
            _ => operands[0].clone(),
        };
        expressions.insert(node.id.into(), expression);
    }
    let mut program = Program::builder();
    for (place, (_, new)) in places.into_iter().zip(&update.targets) {
        program = match place {
            Some(place) => program.update(place, expressions[new].clone()),
            None => program.output(expressions[new].clone()),
        };
    }
    let kernel = jit.kernel(&program.build()?)?;
    Ok((
        UpdateKernel { op: update.op, kernel, scalars, operands: reads.len() - 1, blocks: false },
        reads,
    ))
}
