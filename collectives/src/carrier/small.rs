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
    let mut all = [u8::from(ours)];
    let reducer = Reducer::new(DType::U8, ReduceOp::And, context.size);
    let collective = Collective::new(Kind::AllReduce, 0, Parts::Even(1));
    let pass = Pass { collective, reducer: reducer.as_ref(), input: &[], output: &mut all };
    carrier.run(context, pass).map(|()| all == [1])
}

/// A broadcast, an all-gather or an even all-to-all of `ours`, which has one length on all ranks.
pub(super) fn exchange_words(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    (kind, root): (Kind, usize),
    ours: &[u64],
) -> Result<Vec<u64>, Error> {
    let shape = kind.shape();
    let part = if shape.scatters { ours.len() / context.size } else { ours.len() };
    let (input, mut theirs) = match shape.gathers {
        true => (cast_slice(ours), vec![0; part * context.size]),
        false => (&[][..], ours.to_vec()),
    };
    let collective = Collective::new(kind, root, Parts::Even(part * size_of::<u64>()));
    let output = cast_slice_mut(&mut theirs);
    carrier.run(context, Pass { collective, reducer: None, input, output }).map(|()| theirs)
}

pub(crate) fn all_gather_words(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    ours: &[u64],
) -> Result<Vec<u64>, Error> {
    exchange_words(carrier, context, (Kind::AllGather, 0), ours)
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
    let ours = collective.parts.largest(context.size);
    match collective.has_private_counts() {
        true => compare_counts(carrier, context, collective, ours),
        false => Ok(ours),
    }
}

#[inline(never)]
fn compare_counts(
    carrier: &mut impl for<'a> Carrier<Pass<'a>>,
    context: &Context<'_>,
    collective: &Collective<'_>,
    longest: usize,
) -> Result<usize, Error> {
    // Every uneven all-to-all pays for this, so a small group allocates nothing.
    let (mut few, mut many) = ([[0u64; 2]; 16], Vec::new());
    let both = few.get_mut(..2 * context.size).unwrap_or_else(|| {
        many.resize(2 * context.size, [0; 2]);
        &mut many
    });
    let (ours, theirs) = both.split_at_mut(context.size);
    for (peer, offer) in ours.iter_mut().enumerate() {
        *offer = [collective.parts.range(peer).len() as u64, longest as u64];
    }
    let counts = Collective::new(Kind::AllToAll, 0, Parts::Even(size_of::<[u64; 2]>()));
    let (input, output) = (cast_slice(ours), cast_slice_mut(theirs));
    carrier.run(context, Pass { collective: counts, reducer: None, input, output })?;
    theirs.iter().enumerate().try_fold(0, |longest, (peer, &[sent, its_longest])| match collective
        .received
        .range(peer)
        .len()
    {
        expected if expected as u64 == sent => Ok(longest.max(its_longest as usize)),
        expected => Err(context.health.counts_differ(context.call, peer, sent, expected)),
    })
}
