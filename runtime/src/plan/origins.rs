//! Writes a second program for a unit, which says where its NaNs and infinities were made.
//!
//! Beside each element it carries a *mark*: the last member that made a NaN or an infinity on which
//! the element depends, or 0. A mark outlives its NaN, as when that is compared, and is dropped
//! only where the program itself turns to another value.

use std::collections::HashMap;

use rankwise_devices::DType;
use rankwise_jit::{Error, Expr, Jit, Op, Program, Reduction};

use super::item::{Action, Compute, Flow, Item, ItemId};
use super::kernel::{Call, Draft};

const MARK: DType = DType::I32;

/// The member's place in its unit, and whether it made a NaN rather than an infinity.
pub fn read_mark(mark: i32) -> (usize, bool) {
    ((mark - 1) as usize / 2, mark % 2 == 0)
}

/// The kernel gives each output's marks. It takes one more scalar, and leaves out the marks from
/// that one up. There is none if no float has a bearing on an output.
pub fn marks(
    flow: &Flow,
    members: &[ItemId],
    outputs: impl Iterator<Item = ItemId>,
    jit: &Jit,
) -> Result<Option<(Call, Program)>, Error> {
    let Draft { expressions, inputs, scalars, mut program } = Draft::new(flow, members);
    let (limit, mut marks) = (Expr::scalar(scalars.len(), MARK), HashMap::new());
    for (place, &id) in members.iter().enumerate() {
        let (item, value) = (&flow.items[id], &expressions[&id]);
        let Action::Compute(compute) = item.action else { return Ok(None) };
        let operands = Vec::from_iter(item.inputs.iter().map(|it| expressions[it].clone()));
        let theirs = Vec::from_iter(item.inputs.iter().map(|it| marks.get(it).cloned()));
        let gathered = |each: Expr| match compute {
            Compute::Reduce(..) => each.reduce(Reduction::Max),
            _ => each,
        };
        let mut found = Vec::new();
        for (operand, mark) in theirs.iter().enumerate() {
            let Some(mark) = mark else { continue };
            match compute {
                Compute::Apply(Op::IsNan | Op::IsInf) => {}
                Compute::Apply(Op::Eq | Op::Ne) if item.inputs[0] == item.inputs[1] => {}
                Compute::Apply(op) => {
                    let counts = counts(op, operand, &operands, &theirs, value);
                    found.push(counts.map_or_else(|| mark.clone(), |it| it.select(mark, 0)));
                }
                _ => found.push(gathered(mark.clone())),
            }
        }
        if item.dtype().is_float() {
            let floats = || operands.iter().filter(|it| it.dtype().is_float());
            let none = |test: fn(&Expr) -> Expr| {
                let any = floats().map(test).reduce(|a, b| a | b);
                any.map_or(Expr::constant(true, DType::Bool), |it| gathered(it.cast(MARK)).eq(0))
            };
            let made_infinity = value.is_inf() & none(|it| it.is_inf() | it.is_nan());
            let made_nan = value.is_nan() & none(Expr::is_nan);
            for (is_made, mark) in [made_infinity, made_nan].into_iter().zip(1 + 2 * place as i32..)
            {
                found.push((is_made & limit.gt(mark)).select(&Expr::constant(mark, MARK), 0));
            }
        }
        marks.extend(found.into_iter().reduce(|a, b| a.maximum(b)).map(|mark| (id, mark)));
    }
    let outputs = Vec::from_iter(outputs.filter_map(|output| marks.remove(&output)));
    if outputs.is_empty() {
        return Ok(None);
    }
    for (index, &input) in inputs.iter().enumerate() {
        program = program.input(index, flow.items[input].dtype());
    }
    let program = outputs.into_iter().fold(program, |it, marks| it.output(marks)).build()?;
    let kernel = jit.kernel_for(&program, flow.items[members[0]].device)?;
    Ok(Some((Call { kernel, inputs, scalars }, program)))
}

/// Where an operand has a bearing on the result, unless it has everywhere.
fn counts(
    op: Op,
    operand: usize,
    operands: &[Expr],
    marks: &[Option<Expr>],
    result: &Expr,
) -> Option<Expr> {
    let (own, a, b) = (&operands[operand], &operands[0], &operands[1 % operands.len()]);
    let (is_float, is_bool) = (own.dtype().is_float(), own.dtype() == DType::Bool);
    let is_not = |it: &Expr| it.eq(false);
    Some(match (op, operand) {
        (Op::Select, 1) => a.clone(),
        (Op::Select, 2) => is_not(a),
        (Op::SwitchGt0, 1) => a.gt(0),
        (Op::CondLeqMov, 2) => a.le(b),
        (Op::CondLtMov, 2) => a.lt(b),
        // A clamp is a choice too.
        (Op::Max | Op::Min | Op::Relu, _) if is_float => own.eq(result) | own.is_nan(),
        // An infinity compares as a number does, and a comparison with one is a test.
        (Op::Lt | Op::Le | Op::Gt | Op::Ge | Op::Eq | Op::Ne, _) if is_float => {
            is_not(&(a.is_inf() | b.is_inf()))
        }
        // A sound operand may settle it alone.
        (Op::And | Op::Or, _) if is_bool => {
            let leaves_it_open = operands[1 - operand].eq(op == Op::And);
            marks[1 - operand].iter().fold(leaves_it_open, |it, mark| it | mark.gt(0))
        }
        _ => return None,
    })
}

/// Whether a member can give a finite result for a NaN from another, or with `or_infinity` for
/// an infinity, other than by a choice.
pub fn can_absorb(flow: &Flow, members: &[ItemId], or_infinity: bool) -> bool {
    members.iter().map(|&member| &flow.items[member]).any(|item| {
        item.inputs.iter().enumerate().any(|(operand, input)| {
            (absorbs_nan(item, operand) || or_infinity && absorbs_infinity(item, operand))
                && flow.items[*input].dtype().is_float()
                && members.binary_search(input).is_ok()
        })
    })
}

fn absorbs_nan(item: &Item, operand: usize) -> bool {
    use Op::*;
    match item.action {
        Action::Compute(Compute::Apply(IsNan | IsInf)) => false,
        Action::Compute(Compute::Apply(Pow | HSwishGrad)) => true,
        Action::Compute(Compute::Apply(SwitchGt0 | AbsGrad)) => operand == 0,
        Action::Compute(Compute::Apply(CondLeqMov | CondLtMov)) => operand < 2,
        _ => !item.dtype().is_float(),
    }
}

fn absorbs_infinity(item: &Item, operand: usize) -> bool {
    use Op::*;
    match item.action {
        Action::Compute(Compute::Apply(op)) => !matches!(
            (op, operand),
            (Add | Sub | Mul | Negate | Abs | Sqrt | Log | FuseMulAdd3 | FuseMulAdd4, _)
                | (Select | Max | Min | Relu | IsNan | IsInf, _)
                | (Div, 0)
                | (SwitchGt0, 1)
        ),
        Action::Compute(Compute::Cast | Compute::Reduce(Reduction::Sum | Reduction::Mean, _)) => {
            false
        }
        _ => true,
    }
}
