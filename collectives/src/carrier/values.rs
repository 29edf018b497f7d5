//! Moves strings of bytes whose lengths only their senders know: first those, then the bytes.

use super::interface::{Carrier, Context, Pass};
use super::small::{all_gather_words, broadcast_words, exchange_counts};
use crate::collective::{Collective, Division};
use crate::kind::Kind;
use crate::{Cause, Error};

/// The longest value, which is also what one peer can make this rank allocate.
pub(crate) const MAX_VALUE_BYTES: usize = 1 << 30;

/// `ours` has a value for each part of the input. The result has one for each part of the output.
pub(crate) fn exchange_values(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    kind: Kind,
    root: usize,
    ours: &[&[u8]],
) -> Result<Vec<Vec<u8>>, Error> {
    let (Context { rank, size, .. }, shape) = (*context, kind.shape());
    let mut lengths = Vec::from_iter(ours.iter().map(|it| it.len() as u64));
    lengths.resize(if shape.scatters { size } else { 1 }, 0);
    let divide = |lengths: &[u64]| match shape.is_in_place() {
        true => Division::Even(lengths[0] as usize),
        false => Division::uneven(lengths.iter().map(|&len| len as usize)),
    };
    let own = (kind == Kind::AllToAll).then(|| divide(&lengths));
    let mut longest = None;
    if let Some(own) = &own {
        let note = &mut |peer, len| {
            lengths[peer] = len;
            Ok(())
        };
        longest = Some(exchange_counts(carrier, context, own.parts(), note)?);
    } else if shape.gathers {
        lengths = all_gather_words(carrier, context, &lengths)?;
    } else {
        lengths = broadcast_words(carrier, context, root, lengths)?;
    }
    if let Some(len) = lengths.iter().find(|&&len| len > MAX_VALUE_BYTES as u64) {
        let told = format_args!("was told of a value of {len} bytes, which is over the limit");
        return Err(context.fail(Cause::Aborted, told));
    }
    let received = divide(&lengths);
    let (parts, received) = (own.as_ref().unwrap_or(&received).parts(), received.parts());
    let collective = Collective { received, longest, ..Collective::new(kind, root, parts) };

    let senders = collective.senders(size);
    let senders = if collective.writes(rank) || shape.is_in_place() { senders } else { 0..0 };
    let len = senders.clone().last().map_or(0, |last| collective.target(last, rank).end);
    let mut output = bytemuck::try_zeroed_vec(len).map_err(|()| out_of_memory(context, len))?;
    let joined = if shape.scatters { join(context, ours)? } else { Vec::new() };
    let mut input =
        if shape.scatters { &joined } else { ours.first().copied().unwrap_or_default() };
    if shape.is_in_place() && rank == root {
        output.copy_from_slice(std::mem::take(&mut input));
    }
    carrier.run(context, Pass { collective, reducer: None, input, output: &mut output })?;
    if senders.len() == 1 {
        return Ok(vec![output]);
    }
    senders.map(|sender| join(context, &[&output[collective.target(sender, rank)]])).collect()
}

fn join(context: &Context<'_>, values: &[&[u8]]) -> Result<Vec<u8>, Error> {
    let (mut joined, len) = (Vec::new(), values.iter().map(|it| it.len()).sum());
    joined.try_reserve_exact(len).map_err(|_| out_of_memory(context, len))?;
    values.iter().for_each(|value| joined.extend_from_slice(value));
    Ok(joined)
}

/// Peers are committed by now, so this ends the group.
fn out_of_memory(context: &Context<'_>, len: usize) -> Error {
    context.fail(Cause::Aborted, format_args!("has no memory for {len} bytes of values"))
}
