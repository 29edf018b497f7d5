//! Each collective in terms of NCCL's primitives.
#![allow(unsafe_code)]

use super::api::{Comm, Outcome, Primitive};
use crate::ReduceOp;
use crate::collective::Parts;
use crate::device::Transfer;
use crate::kind::Kind;

/// An address on the GPU, and the bytes of one part there. A whole buffer is given by its first.
type Part = (*mut u8, usize);

pub(super) fn issue(comm: &Comm, transfer: &Transfer) -> Outcome {
    let plan = &transfer.plan;
    let (sources, targets, rank, root) = (plan.sources(), plan.targets(), plan.rank, plan.root);
    let source = |part| sources.part(part).map(|it| (transfer.source(&it), it.bytes.len()));
    let target = |part| targets.part(part).map(|it| (transfer.target(&it), it.bytes.len()));
    let reduction = plan.reduction.map(|op| match op {
        // Up to 2.29.3, NCCL's average over one rank leaves the last elements unwritten. Its sum copies.
        ReduceOp::Avg if plan.size == 1 => (plan.dtype, ReduceOp::Sum),
        _ => (plan.dtype, op),
    });
    let issue = |primitive, (from, bytes): Part, (to, _): Part| match bytes {
        // Every rank that is concerned knows that it is empty.
        0 => Ok(()),
        // SAFETY: the plan has checked the lengths, and its transfer holds the buffers until the
        // side stream is past this, or until their streams wait for that.
        _ => unsafe { comm.issue(primitive, [from, to], bytes, reduction) },
    };
    let each_tensor = |primitive| {
        let mut tensors = source(sources.ranks.start).zip(target(targets.ranks.start));
        tensors.try_for_each(|(from, to)| issue(primitive, from, to))
    };
    match (plan.kind, plan.collective().parts) {
        (Kind::AllReduce, _) => each_tensor(Primitive::AllReduce),
        (Kind::Reduce, _) => each_tensor(Primitive::Reduce { root }),
        (Kind::Broadcast, _) => each_tensor(Primitive::Broadcast { root }),
        (Kind::AllGather, Parts::Even(_)) => each_tensor(Primitive::AllGather),
        (Kind::ReduceScatter, Parts::Even(_)) => each_tensor(Primitive::ReduceScatter),
        (Kind::AllGather, _) => (0..plan.size).try_for_each(|root| {
            target(root).zip(source(rank)).try_for_each(|(part, ours)| {
                issue(Primitive::Broadcast { root }, if root == rank { ours } else { part }, part)
            })
        }),
        (Kind::ReduceScatter, _) => (0..plan.size).try_for_each(|root| {
            source(root).zip(target(rank)).try_for_each(|(part, ours)| {
                issue(Primitive::Reduce { root }, part, if root == rank { ours } else { part })
            })
        }),
        (kind, _) => {
            // The side that is not divided goes to the root, or comes from it.
            for part in sources.ranks.clone() {
                let to = if kind.shape().scatters { part } else { root };
                source(part).try_for_each(|it| issue(Primitive::Send { to }, it, it))?;
            }
            for part in targets.ranks.clone() {
                let from = if kind.shape().gathers { part } else { root };
                target(part).try_for_each(|it| issue(Primitive::Receive { from }, it, it))?;
            }
            Ok(())
        }
    }
}
