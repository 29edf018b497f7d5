//! Each collective in terms of NCCL's primitives.
#![allow(unsafe_code)]

use std::time::Duration;

use rankwise_devices::cuda::Current;
use rankwise_devices::{Counter, DType, Device, Stream, Tensor};

use super::api::Outcome;
use super::comm::{Batch, Comm, Primitive, Reduction};
use crate::ReduceOp;
use crate::collective::Parts;
use crate::device::{Addresses, nccl_codes};
use crate::kind::Kind;
use crate::operation::Plan;

/// Long enough for NCCL to choose the algorithms that it has for long buffers.
const TRIAL_BYTES: usize = 8 << 20;
const TRIAL_INSPECTION: Duration = Duration::from_millis(5);

/// An address on the GPU, and the bytes of one part there. A whole buffer is given by its first.
type Part = (*mut u8, usize);

fn reduction(dtype: DType, op: ReduceOp, ranks: usize) -> Option<Reduction> {
    nccl_codes(dtype, op, ranks).map(|(code, op)| (code, dtype.component().size(), op))
}

/// Queues a collective that suits NCCL.
pub(super) fn queue(comm: &Comm, plan: &Plan, addresses: &Addresses, stream: &Stream) -> Outcome {
    let current = Current::of(stream).map_err(|error| error.to_string())?;
    let reduction = plan.reduction.and_then(|op| reduction(plan.dtype, op, plan.size));
    comm.queue(&current, reduction, |batch| issue(batch, plan, addresses))
}

/// Runs the usual operations on zeros. NCCL connects ranks only when an algorithm first needs it, and
/// if it can't, that must show while the ranks can still choose to do without it.
pub(super) fn try_out(comm: &Comm, stream: &Stream, (rank, size): (usize, usize)) -> Outcome {
    use Primitive::*;
    let (device, text) = (Device::of(stream), |error: rankwise_devices::Error| error.to_string());
    let current = Current::of(stream).map_err(text)?;
    let bytes = TRIAL_BYTES.max(8 * size);
    let mut memory = Tensor::zeros(&device, DType::U8, &[bytes]).map_err(text)?;
    let start = memory.as_mut().map_err(text)?.as_mut_ptr();
    let trials: [&[(Primitive, usize, usize)]; 5] = [
        &[(AllReduce, 0, 4)],
        &[(AllReduce, 0, bytes)],
        &[(AllGather, 4 * rank, 4)],
        &[(Broadcast { root: 0 }, 0, 4)],
        &[
            (Send { to: (rank + 1) % size }, 4, 4),
            (Receive { from: (rank + size - 1) % size }, 0, 4),
        ],
    ];
    for trial in trials {
        comm.queue(&current, reduction(DType::F32, ReduceOp::Sum, size), |batch| {
            trial.iter().try_for_each(|&(primitive, from, bytes)| {
                // SAFETY: all lie within the tensor, whose memory is reused only in this stream's order.
                unsafe { batch.issue(primitive, [start.add(from), start], bytes) }
            })
        })?;
    }
    let ended = Counter::new(&device).map_err(text)?;
    stream.set_counter(&ended, 1).map_err(text)?;
    while !ended.wait(1, TRIAL_INSPECTION) && !comm.is_ending() {
        comm.inspect()?;
    }
    comm.inspect()
}

fn issue(batch: &Batch, plan: &Plan, addresses: &Addresses) -> Outcome {
    let (sources, targets, rank, root) = (plan.sources(), plan.targets(), plan.rank, plan.root);
    let source = |part| sources.part(part).map(|it| (addresses.source(&it), it.bytes.len()));
    let target = |part| targets.part(part).map(|it| (addresses.target(&it), it.bytes.len()));
    let issue = |primitive, (from, bytes): Part, (to, _): Part| match bytes {
        // Every rank that is concerned knows that it is empty.
        0 => Ok(()),
        // SAFETY: the plan has checked the lengths, and its transfer holds the buffers until the
        // stream is past this, or until their streams wait for that.
        _ => unsafe { batch.issue(primitive, [from, to], bytes) },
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
