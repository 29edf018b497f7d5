//! Sums a list of tensors as one, to match peers that may have a single buffer.
//!
//! A carrier takes one stretch of memory, so the list crosses in chunks, each scaled while it is in the
//! cache. All ranks must then cut alike, so a long sum on one host first asks whether any has a list.

use super::host::Host;
use super::interface::{Carrier, Context, Pass};
use super::packing::List;
use super::small::all_agree;
use crate::collective::{Collective, Parts};
use crate::cut::pieces;
use crate::kind::Kind;
use crate::operation::{Plan, Slice};
use crate::reduce::{Pointers, Reducer};
use crate::{Error, ReduceOp};

/// Up to this a list is packed whole, and nobody is asked.
const MAX_PACKED_BYTES: usize = 1 << 20;
const CHUNK_BYTES_A_RANK: usize = 128 << 10;
const MAX_CHUNK_BYTES: usize = 4 << 20;

/// Whether a peer may have made the same call with a list, and in chunks.
#[inline]
pub(crate) fn may_be_chunked(plan: &Plan, bytes: usize) -> bool {
    bytes > MAX_PACKED_BYTES
        && plan.kind == Kind::AllReduce
        && plan.reduction == Some(ReduceOp::Sum)
        && plan.dtype.component().is_float()
}

/// How many of the `bytes` go in one pass.
fn agree_on_chunk(
    host: &mut Host,
    context: &Context<'_>,
    bytes: usize,
    has_list: bool,
) -> Result<usize, Error> {
    let is_whole = bytes <= MAX_PACKED_BYTES
        || match context.size {
            1 => !has_list,
            _ => !host.has_arena() || all_agree(host, context, !has_list)?,
        };
    Ok(if is_whole { bytes } else { (CHUNK_BYTES_A_RANK * context.size).min(MAX_CHUNK_BYTES) })
}

fn sum(host: &mut Host, context: &Context<'_>, plan: &Plan, data: &mut [u8]) -> Result<(), Error> {
    let collective = Collective::new(Kind::AllReduce, 0, Parts::Even(data.len()));
    host.run(context, Pass { collective, reducer: plan.reducer.as_ref(), input: &[], output: data })
}

/// The side of a rank with one buffer, for which [`may_be_chunked`] holds.
#[inline(never)]
pub(crate) fn sum_buffer(
    host: &mut Host,
    context: &Context<'_>,
    plan: &Plan,
    data: &mut [u8],
) -> Result<(), Error> {
    let chunk = agree_on_chunk(host, context, data.len(), false)?;
    data.chunks_mut(chunk).try_for_each(|chunk| sum(host, context, plan, chunk))
}

/// The side of a rank with a list, to which `scaler` is applied first.
pub(crate) fn sum_list(
    host: &mut Host,
    context: &Context<'_>,
    List { plan, outputs, .. }: List<'_, '_>,
    scaler: &Reducer,
    scratch: &mut Vec<u8>,
) -> Result<(), Error> {
    let bytes = outputs.iter().map(|it| it.len()).sum();
    if bytes == 0 {
        return sum(host, context, plan, &mut []);
    }
    let chunk = agree_on_chunk(host, context, bytes, true)?;
    // Links need it all at once, which the group's scratch memory must not grow to.
    let scratch = if chunk > MAX_CHUNK_BYTES { &mut Vec::new() } else { scratch };
    let pointers = &mut Pointers::with_capacity(1);
    for piece in pieces(0..bytes, chunk) {
        let slices = Vec::from_iter(plan.targets().packed(piece.clone()));
        if let [(Slice { tensor, bytes }, _)] = &slices[..] {
            let data = &mut outputs[*tensor][bytes.clone()];
            scaler.fold(data, [None].into_iter(), pointers);
            sum(host, context, plan, data)?;
            continue;
        }
        scratch.resize(scratch.len().max(piece.len()), 0);
        for (Slice { tensor, bytes }, packed) in slices.iter().cloned() {
            let source = &outputs[tensor][bytes];
            scaler.fold(&mut scratch[packed], [Some(source)].into_iter(), pointers);
        }
        sum(host, context, plan, &mut scratch[..piece.len()])?;
        for (Slice { tensor, bytes }, packed) in slices {
            outputs[tensor][bytes].copy_from_slice(&scratch[packed]);
        }
    }
    Ok(())
}
