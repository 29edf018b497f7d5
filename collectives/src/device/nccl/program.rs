//! Each collective in terms of NCCL's primitives.
#![allow(unsafe_code)]

use super::api::{Comm, Outcome, Primitive};
use crate::ReduceOp;
use crate::call::Kind;
use crate::device::Plan;
use crate::device::strands::Span;

pub(super) fn issue(comm: &Comm, plan: &Plan) -> Outcome {
    let (sources, targets) = (&plan.sources.0, &plan.targets.0);
    let (rank, root) = (plan.seat.rank, plan.root);
    let reduction = plan.reduction.map(|(op, _)| match op {
        // Up to 2.29.3, NCCL's average over one rank leaves the last elements unwritten. Its sum copies.
        ReduceOp::Avg if plan.seat.size == 1 => (plan.dtype, ReduceOp::Sum),
        _ => (plan.dtype, op),
    });
    // `from` and `to` are one part each. A whole buffer is given by its first.
    let issue = |primitive, from: &Span, to: &Span| match from.bytes {
        // Every rank that is concerned knows that it is empty.
        0 => Ok(()),
        // SAFETY: the plan has checked the lengths, and its transfer holds the buffers until the
        // lane is past this, or until their streams wait for that.
        bytes => unsafe { comm.issue(primitive, [from.pointer(), to.pointer()], bytes, reduction) },
    };
    let each_tensor = |primitive| {
        let [from, to] = [sources.iter().chain(targets), targets.iter().chain(sources)];
        let pairs = from.take(1).flatten().zip(to.take(1).flatten());
        pairs.into_iter().try_for_each(|(from, to)| issue(primitive, from, to))
    };
    let each_part = |strands: &[Vec<Span>], one: &dyn Fn(usize, &Span) -> Outcome| {
        strands.iter().enumerate().try_for_each(|(peer, strand)| one(peer, &strand[0]))
    };
    match (plan.kind, plan.is_even) {
        (Kind::AllReduce, _) => each_tensor(Primitive::AllReduce),
        (Kind::Reduce, _) => each_tensor(Primitive::Reduce { root }),
        (Kind::Broadcast, _) => each_tensor(Primitive::Broadcast { root }),
        (Kind::AllGather, true) => each_tensor(Primitive::AllGather),
        (Kind::ReduceScatter, true) => each_tensor(Primitive::ReduceScatter),
        (Kind::AllGather, false) => each_part(targets, &|root, part| {
            let from = if root == rank { &sources[0][0] } else { part };
            issue(Primitive::Broadcast { root }, from, part)
        }),
        (Kind::ReduceScatter, false) => each_part(sources, &|root, part| {
            let to = if root == rank { &targets[0][0] } else { part };
            issue(Primitive::Reduce { root }, part, to)
        }),
        (kind, _) => {
            // The side that is not divided belongs to the root.
            let to = |peer| if kind == Kind::Gather { root } else { peer };
            let from = |peer| if kind == Kind::Scatter { root } else { peer };
            each_part(sources, &|peer, it| issue(Primitive::Send { to: to(peer) }, it, it))?;
            each_part(targets, &|peer, it| issue(Primitive::Receive { from: from(peer) }, it, it))
        }
    }
}
