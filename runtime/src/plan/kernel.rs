//! Writes a unit as a program for the JIT.

use std::collections::HashMap;

use rankwise_jit::{Error, Expr, Jit, Kernel, Program, ProgramBuilder};

use super::fuse::reduced_axis;
use super::item::{Action, Argument, Compute, Flow, ItemId};

/// A kernel, and the items to call it with.
#[derive(Debug)]
pub struct Call {
    pub kernel: Kernel,
    pub inputs: Vec<ItemId>,
    pub scalars: Vec<Argument>,
}

/// A unit's members and their operands, as expressions.
pub struct Draft {
    pub expressions: HashMap<ItemId, Expr>,
    pub inputs: Vec<ItemId>,
    pub scalars: Vec<Argument>,
    /// It has the axis, and no output yet.
    pub program: ProgramBuilder,
}

impl Draft {
    pub fn new(flow: &Flow, members: &[ItemId]) -> Self {
        let mut expressions: HashMap<ItemId, Expr> = HashMap::new();
        let (mut inputs, mut scalars) = (Vec::new(), Vec::new());
        let mut program = Program::builder();
        for &id in members {
            let item = &flow.items[id];
            let mut leaf = |id: ItemId| match (&flow.items[id].action, flow.items[id].dtype()) {
                (Action::Number(Argument::Literal(number)), dtype) => {
                    Expr::constant(number.scalar(), dtype)
                }
                (Action::Number(argument), dtype) => {
                    scalars.push(*argument);
                    Expr::scalar(scalars.len() - 1, dtype)
                }
                (_, dtype) => {
                    inputs.push(id);
                    Expr::input(inputs.len() - 1, dtype)
                }
            };
            let operand = |&id: &ItemId| expressions.entry(id).or_insert_with(|| leaf(id)).clone();
            let operands = Vec::from_iter(item.inputs.iter().map(operand));
            let expression = match item.action {
                Action::Compute(Compute::Apply(op)) => Expr::apply(op, &operands),
                Action::Compute(Compute::Power(exponent)) => operands[0].pow_const(exponent.get()),
                Action::Compute(Compute::Reduce(reduction, _)) => operands[0].reduce(reduction),
                _ => operands[0].cast(item.dtype()),
            };
            expressions.insert(id, expression);
            if let Some(axis) = reduced_axis(item) {
                // Counted from the last, the same kernel serves any rank.
                program = program.axis(axis as isize - item.layout.rank() as isize);
            }
        }
        Self { expressions, inputs, scalars, program }
    }
}

/// Each output comes with the item, if any, whose memory it takes over.
pub fn compile(
    flow: &Flow,
    members: &[ItemId],
    outputs: &[(ItemId, Option<ItemId>)],
    jit: &Jit,
) -> Result<Call, Error> {
    let Draft { expressions, mut inputs, scalars, mut program } = Draft::new(flow, members);
    for &(output, replaced) in outputs {
        let expression = expressions[&output].clone();
        program = match inputs.iter().position(|&input| Some(input) == replaced) {
            Some(index) => program.update(index, expression),
            None => program.output(expression),
        };
    }
    inputs.retain(|&input| outputs.iter().all(|&(_, replaced)| replaced != Some(input)));
    let device = flow.items[outputs[0].0].device;
    Ok(Call { kernel: jit.kernel_for(&program.build()?, device)?, inputs, scalars })
}
