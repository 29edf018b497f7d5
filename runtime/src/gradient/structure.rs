//! The derivatives of everything that is not elementwise.

use rankwise_collectives::ReduceOp;
use rankwise_devices::DType;
use rankwise_jit::Reduction;

use super::{Pull, elementwise};
use crate::graph::operation::{Extent, Operation};
use crate::{Collective, Value};

/// The gradient of one operand. `None` stands for zero.
pub fn pull(operation: &Operation, pull: &Pull<'_>) -> Result<Option<Value>, String> {
    use Operation::*;
    let Pull { inputs, output, gradient: g, operand } = *pull;
    let x = &inputs[operand];
    Ok(Some(match operation {
        Elementwise(op) => return Ok(elementwise::pull(*op, pull)?.map(|it| pull.unbroadcast(it))),
        Cast(_) => g.cast(x.dtype_or_default()),
        Power(exponent) if exponent.get() == 0.0 => return Ok(None),
        Power(exponent) => x.pow_const(exponent.get() - 1.0) * exponent.get() * g,
        Reduce(Reduction::Sum, _) => g.broadcast_like(x),
        Reduce(Reduction::Mean, axis) => {
            // A length may be more than an f16 can hold.
            let dtype = x.dtype_or_default();
            let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
            (g.cast(wide) / x.size(*axis, wide)).cast(dtype).broadcast_like(x)
        }
        Reduce(Reduction::Max | Reduction::Min, axis) => {
            let is_chosen = x.eq(output).cast(x.dtype_or_default());
            g * &is_chosen / is_chosen.reduce(Reduction::Sum, *axis)
        }
        Matmul => matmul(pull),
        Reshape(_) | ReshapeLike => g.then(ReshapeLike, &[x]),
        Broadcast(_) | BroadcastLike => pull.unbroadcast(g.clone()),
        SumLike => g.broadcast_like(x),
        Permute(order) => {
            let mut back = vec![0; order.len()];
            order.iter().enumerate().for_each(|(to, &from)| back[from] = to);
            g.permute(&back)
        }
        Transpose(a, b) => g.transpose(*a, *b),
        Squeeze(axis) => g.unsqueeze(*axis),
        Unsqueeze(axis) => g.squeeze(*axis),
        Slice(cut) => g.then(Unslice(*cut), &[x]),
        Unslice(cut) => g.then(Slice(*cut), &[]),
        Concat(axis) => g.then(Part { axis: *axis, index: operand }, &Vec::from_iter(inputs)),
        Part { axis, index } => {
            let zeros = |like: &Value| crate::Operand::beside(0.0, g).broadcast_like(like);
            let mut parts = Vec::from_iter(inputs[1..].iter().map(zeros));
            parts[*index] = g.clone();
            g.graph().concat(&Vec::from_iter(&parts), *axis)
        }
        Lookup => g.then(Scatter, &[&inputs[1], x]),
        Scatter => g.lookup(&inputs[1]),
        Pick => {
            let is_picked = x.then(Positions, &[]).eq(inputs[1].cast(DType::I64).unsqueeze(-1));
            is_picked.select(&g.unsqueeze(-1), 0.0)
        }
        Copy(_) => g.to_device(x.fact().map_err(|error| error.to_string())?.device),
        Operation::Collective { kind, group } => collective(*kind, group, g)?,
        _ => return Err("it has no gradient; put stop_gradient on its outputs".into()),
    }))
}

fn matmul(pull: &Pull<'_>) -> Value {
    let (a, b, g) = (&pull.inputs[0], &pull.inputs[1], pull.gradient);
    let rows =
        |x: &Value, rank| x.then(Operation::Reshape(vec![Extent::Rest, Extent::Of(0, rank)]), &[]);
    match (pull.operand, a.rank(), b.rank()) {
        (0, ..) => pull.unbroadcast(g.matmul(&b.t())),
        // One product over all rows, in place of one for each batch and a sum.
        (_, Some(rank @ 3..), Some(2)) => rows(a, rank - 1).t().matmul(&rows(g, rank - 1)),
        _ => pull.unbroadcast(a.t().matmul(g)),
    }
}

fn collective(kind: Collective, group: &str, g: &Value) -> Result<Value, String> {
    use Collective::*;
    use ReduceOp::{Avg, ScaledSum, Sum};
    let (graph, run) = (g.graph(), |kind| g.collective(kind, group));
    Ok(match kind {
        AllReduce(Sum | Avg | ScaledSum(_)) | AllToAll => run(kind),
        Broadcast(root) => {
            let is_root = graph.rank(group, DType::U64).eq(root as u64);
            is_root.select(&run(AllReduce(Sum)), 0.0)
        }
        AllGather => run(ReduceScatter(Sum)),
        ReduceScatter(Sum) => run(AllGather),
        ReduceScatter(ScaledSum(scale)) => run(AllGather) * scale,
        ReduceScatter(Avg) => run(AllGather) / graph.ranks(group, g.dtype_or_default()),
        AllReduce(op) | ReduceScatter(op) => {
            return Err(format!("{op} over ranks has no gradient"));
        }
    })
}
