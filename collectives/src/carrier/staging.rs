//! Carries device buffers over a carrier of host memory: the host's share of staging, piece by piece.

use rankwise_devices::{BufferMut, RawBuffer};

use super::interface::{Carrier, Context, Pass};
use crate::Error;
use crate::collective::Collective;
use crate::device::Transfer;

/// `longest` is the bytes in the longest part of any rank.
pub(super) fn stage(
    context: &Context<'_>,
    host: &mut impl for<'a> Carrier<Pass<'a>>,
    transfer: &Transfer,
    longest: usize,
) -> Result<(), Error> {
    transfer.advance(0)?;
    for piece in 0..transfer.pieces {
        transfer.wait_for_tick(context.call, transfer.tick(piece + 1))?;
        transfer.check_sound(context.call)?;
        run_piece(context, host, transfer, piece)?;
        transfer.advance(piece + 1)?;
    }
    // In an uneven all-to-all, other ranks may need more pieces than this one has anything in.
    (transfer.pieces..longest.div_ceil(transfer.width))
        .try_for_each(|piece| run_piece(context, host, transfer, piece))?;
    transfer.wait_for_tick(context.call, transfer.last_tick())
}

fn run_piece(
    context: &Context<'_>,
    host: &mut impl for<'a> Carrier<Pass<'a>>,
    transfer: &Transfer,
    piece: usize,
) -> Result<(), Error> {
    let (plan, range) = (&transfer.plan, transfer.range(piece));
    let (whole, dtype) = (plan.collective(), plan.dtype);
    let [parts, received] = [whole.parts, whole.received].map(|it| it.within(&range, plan.size));
    let collective = Collective { parts: parts.parts(), received: received.parts(), ..whole };
    let is_in_place = plan.kind.shape().is_in_place();
    let bytes = match is_in_place {
        true => [0, collective.parts.range(0).len()],
        false => [plan.sources(), plan.targets()]
            .map(|side| side.packed(range.clone()).last().map_or(0, |(_, packed)| packed.end)),
    };
    let slot = transfer.side.slot(piece);
    #[allow(unsafe_code)]
    // SAFETY: a piece fits its slot, which the stream has filled, and leaves alone until the
    // host's next tick.
    let [mut input, mut output] =
        [0, 1].map(|side| unsafe { RawBuffer::new(slot[side], bytes[side] / dtype.size(), dtype) });
    let (input, mut output) = (input.view_mut(), output.view_mut());

    let reducer = plan.reducer.as_ref();
    if reducer.is_some() && context.checks_finite {
        let fed = if is_in_place { output.bytes() } else { input.bytes() };
        for (slice, packed) in plan.sources().packed(range) {
            let tensor = plan.list.is_some().then_some(slice.tensor);
            context.check_finite(dtype, &fed[packed], slice.bytes.start, tensor)?;
        }
    }
    let input = input.bytes();
    output.write(|output| host.run(context, Pass { collective, reducer, input, output }))
}
