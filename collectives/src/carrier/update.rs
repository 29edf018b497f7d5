//! A reduce-scatter, an update of each reduced piece by its owner, and an all-gather.
//!
//! The same *window* of every rank's shard goes through all three phases at once, so the reduced
//! gradients never exist as a whole, and all ranks update at the same time.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwise_devices::DType;

use super::interface::{Carrier, Context, Pass};
use super::links::Schedules;
use crate::collective::{Collective, Parts};
use crate::compression::Lossy;
use crate::cut::{Cut, LINE, pieces, within};
use crate::kind::Kind;
use crate::reduce::Reducer;
use crate::schedule::tuning::PIECE_BYTES;
use crate::update::Bytes;
use crate::{Cause, Error, UpdateError};

/// A window where schedules move the data. They keep two pieces under way.
const LINK_WINDOW_BYTES: usize = 2 * PIECE_BYTES;
/// A window where no round or message has to be paid for.
pub(super) const FREE_WINDOW_BYTES: usize = 32 << 10;

pub(crate) type Closure<'a> = &'a mut dyn FnMut(Bytes<'_>) -> Result<(), UpdateError>;
pub(crate) type Panic = Option<Box<dyn Any + Send>>;

/// How the elements are divided.
#[derive(Clone, Copy)]
pub(super) struct Shards {
    pub(super) owners: Cut,
    /// The bytes of a gradient, and of a weight.
    pub(super) sizes: [usize; 2],
}

impl Shards {
    /// Windows, counted in elements from a shard's start, that take at most `bytes` of either buffer.
    pub(super) fn windows(self, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        pieces(self.owners.share(0), self.elements_in(bytes))
    }

    pub(super) fn elements_in(self, bytes: usize) -> usize {
        bytes / self.sizes[0].max(self.sizes[1])
    }

    /// Where a rank's window lies among the bytes of the gradients.
    #[inline]
    pub(super) fn gradients(self, rank: usize, window: &Range<usize>) -> Range<usize> {
        self.bytes(rank, window, self.sizes[0])
    }

    /// Where a rank's window lies among the bytes of the weights.
    #[inline]
    pub(super) fn weights(self, rank: usize, window: &Range<usize>) -> Range<usize> {
        self.bytes(rank, window, self.sizes[1])
    }

    #[inline]
    fn bytes(self, rank: usize, window: &Range<usize>, size: usize) -> Range<usize> {
        let elements = within(self.owners.share(rank), window);
        elements.start * size..elements.end * size
    }
}

/// One call's buffers, and its user's closure.
pub(crate) struct Update<'a> {
    pub(super) gradients: &'a [u8],
    pub(super) weights: &'a mut [u8],
    /// Room for a window of reduced gradients.
    pub(super) reduced: &'a mut [u8],
    pub(super) reducer: &'a Reducer,
    pub(super) shards: Shards,
    dtypes: [DType; 2],
    closure: Closure<'a>,
    /// If `closure` panics, that is an error, and the payload is left here.
    panic: &'a mut Panic,
}

impl<'a> Update<'a> {
    pub(crate) fn new(
        context: &Context<'_>,
        (gradients, reducer): (&'a [u8], &'a Reducer),
        (weights, dtype): (&'a mut [u8], DType),
        scratch: &'a mut Vec<u8>,
        closure: Closure<'a>,
        panic: &'a mut Panic,
    ) -> Self {
        let dtypes = [reducer.dtype(), dtype];
        let owners = Cut::new(0..weights.len() / dtype.size(), context.size, 1);
        let shards = Shards { owners, sizes: dtypes.map(DType::size) };
        scratch.resize(scratch.len().max(LINK_WINDOW_BYTES.min(gradients.len()) + LINE), 0);
        let skew = scratch.as_ptr().addr().wrapping_neg() % LINE;
        let reduced = &mut scratch[skew..];
        Self { gradients, weights, reduced, reducer, shards, dtypes, closure, panic }
    }

    /// Two passes for each window, which keep their choice of algorithm and their care for hosts.
    pub(super) fn run_in_passes(
        mut self,
        carrier: &mut Schedules,
        context: &Context<'_>,
        lossy: Option<Lossy<'_>>,
    ) -> Result<(), Error> {
        let (shards, size) = (self.shards, context.size);
        let mut ranges = vec![0..0; size];
        let compression = lossy.as_ref().map(|it| it.compression);
        let residual = lossy.and_then(|it| it.residual).unwrap_or_default();
        for window in shards.windows(LINK_WINDOW_BYTES) {
            (0..size).for_each(|rank| ranges[rank] = shards.gradients(rank, &window));
            let collective = Collective::new(Kind::ReduceScatter, 0, Parts::Apart(&ranges));
            let collective = Collective { compression, ..collective };
            let (reducer, input) = (Some(self.reducer), self.gradients);
            let output = &mut self.reduced[..ranges[context.rank].len()];
            carrier.run_with_residual(
                context,
                Pass { collective, reducer, input, output },
                residual,
            )?;

            self.apply(context, &window)?;

            (0..size).for_each(|rank| ranges[rank] = shards.weights(rank, &window));
            let collective = Collective::new(Kind::AllGather, 0, Parts::Apart(&ranges));
            let output = &mut *self.weights;
            carrier.run(context, Pass { collective, reducer: None, input: &[], output })?;
        }
        Ok(())
    }

    /// A rank that is alone has only to scale its gradients.
    pub(super) fn run_alone(mut self, context: &Context<'_>) -> Result<(), Error> {
        self.shards.windows(FREE_WINDOW_BYTES).try_for_each(|window| {
            let ours = &self.gradients[self.shards.gradients(0, &window)];
            self.reduced[..ours.len()].copy_from_slice(ours);
            self.reducer.finish(&mut self.reduced[..ours.len()]);
            self.apply(context, &window)
        })
    }

    /// Updates this rank's `window`, whose reduced gradients are ready.
    pub(super) fn apply(
        &mut self,
        context: &Context<'_>,
        window: &Range<usize>,
    ) -> Result<(), Error> {
        let Self { shards, dtypes, .. } = *self;
        let range = within(shards.owners.share(context.rank), window);
        if context.health.has_failed() {
            return Err(context.health.error(Some(context.call)));
        } else if range.is_empty() {
            return Ok(());
        }
        let gradients = &mut self.reduced[..range.len() * shards.sizes[0]];
        if dtypes[0] == DType::Bool {
            gradients.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        let weights = &mut self.weights[shards.weights(context.rank, window)];
        let shard_start = range.start - window.start;
        let piece = Bytes { range: range.clone(), shard_start, dtypes, gradients, weights };
        // Caught, so that peers hear what it said.
        let run = || (self.closure)(piece).map_err(|error| error.to_string());
        let (verb, reason) = match catch_unwind(AssertUnwindSafe(run)) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(reason)) => ("failed", reason),
            Err(panic) => ("panicked", message(&**self.panic.insert(panic)).to_owned()),
        };
        let did = format_args!("{verb} in its update of elements {range:?}: {reason}");
        Err(context.fail(Cause::Aborted, did))
    }
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
