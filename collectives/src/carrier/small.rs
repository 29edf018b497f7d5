//! The short exchanges that a group makes for its own needs, within an operation.

use bytemuck::{cast_slice, cast_slice_mut};

use super::interface::{Carrier, Context, Pass};
use crate::collective::{Collective, Parts};
use crate::kind::Kind;
use crate::reduce::Reducer;
use crate::{DType, Error, ReduceOp};

/// Waits for all ranks, and says whether all of them passed true.
pub(super) fn all_agree(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    ours: bool,
) -> Result<bool, Error> {
    least(carrier, context, [u8::from(ours)]).map(|all| all == [1])
}

/// Waits for all ranks, and gives the least that any passed in each place.
pub(super) fn least<const N: usize>(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    mut all: [u8; N],
) -> Result<[u8; N], Error> {
    let reducer = Reducer::new(DType::U8, ReduceOp::Min, context.size);
    let collective = Collective::new(Kind::AllReduce, 0, Parts::Even(N));
    let pass = Pass { collective, reducer: reducer.as_ref(), input: &[], output: &mut all };
    carrier.run(context, pass).map(|()| all)
}

/// Every rank's `ours`, which has one length on all of them.
pub(crate) fn all_gather_words(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    ours: &[u64],
) -> Result<Vec<u64>, Error> {
    let mut all = vec![0; ours.len() * context.size];
    let collective = Collective::new(Kind::AllGather, 0, Parts::Even(size_of_val(ours)));
    let (input, output) = (cast_slice(ours), cast_slice_mut(&mut all));
    carrier.run(context, Pass { collective, reducer: None, input, output }).map(|()| all)
}

/// The root's `words`, which have one length on all ranks.
pub(super) fn broadcast_words(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    root: usize,
    mut words: Vec<u64>,
) -> Result<Vec<u64>, Error> {
    let output = cast_slice_mut(&mut words);
    let collective = Collective::new(Kind::Broadcast, root, Parts::Even(output.len()));
    carrier.run(context, Pass { collective, reducer: None, input: &[], output }).map(|()| words)
}

/// The bytes in the longest part of any rank, for carriers that go in lockstep.
///
/// In an uneven all-to-all that takes an exchange, which checks that peers send what is expected.
#[inline]
pub(super) fn longest_part(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    collective: &Collective<'_>,
) -> Result<usize, Error> {
    if !collective.has_private_counts() {
        return Ok(collective.parts.largest(context.size));
    }
    let check = &mut |peer, sent| match collective.received.range(peer).len() {
        expected if expected as u64 == sent => Ok(()),
        expected => Err(context.health.counts_differ(context.call, peer, sent, expected)),
    };
    collective
        .longest
        .map_or_else(|| exchange_counts(carrier, context, collective.parts, check), Ok)
}

/// Tells each peer the length of its part of `sent`, and gives `accept` what each has told this rank.
/// Returns the bytes in the longest part of any rank.
#[inline(never)]
pub(super) fn exchange_counts(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    sent: Parts<'_>,
    accept: &mut dyn FnMut(usize, u64) -> Result<(), Error>,
) -> Result<usize, Error> {
    let longest = sent.largest(context.size);
    // Every uneven all-to-all pays for this, so a small group allocates nothing.
    let (mut few, mut many) = ([[0u64; 2]; 16], Vec::new());
    let both = few.get_mut(..2 * context.size).unwrap_or_else(|| {
        many.resize(2 * context.size, [0; 2]);
        &mut many
    });
    let (ours, theirs) = both.split_at_mut(context.size);
    for (peer, offer) in ours.iter_mut().enumerate() {
        *offer = [sent.range(peer).len() as u64, longest as u64];
    }
    let counts = Collective::new(Kind::AllToAll, 0, Parts::Even(size_of::<[u64; 2]>()));
    let (input, output) = (cast_slice(ours), cast_slice_mut(theirs));
    carrier.run(context, Pass { collective: counts, reducer: None, input, output })?;
    theirs.iter().enumerate().try_fold(0, |longest, (peer, &[len, its_longest])| {
        accept(peer, len).map(|()| longest.max(its_longest as usize))
    })
}
