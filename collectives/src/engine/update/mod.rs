//! A reduce-scatter, an update of each reduced piece by its owner, and an all-gather.
//!
//! The work goes in *rounds*. A round takes the same *window* of every rank's shard through all three
//! phases, so the reduced gradients never exist as a whole, and all ranks update at the same time.

mod local;
mod rounds;

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwise_devices::{DType, View, ViewMut};

use super::direct::LINE;
use super::seat::check_len;
use super::{Context, Engine, Task};
use crate::call::Kind;
use crate::health::Health;
use crate::reduce::Reducer;
use crate::schedule::tuning::PIECE_BYTES;
use crate::schedule::{Collective, Parts};
use crate::update::{Bytes, Owners, Updating};
use crate::{Call, Cause, Error, ReduceOp, UpdateError};

/// A window where schedules move the data. It fills both of their lanes.
const LINK_WINDOW_BYTES: usize = 2 * PIECE_BYTES;
/// A window where no meeting or message has to be paid for.
const FREE_WINDOW_BYTES: usize = 32 << 10;

type Closure<'a> = &'a mut dyn FnMut(Bytes<'_>) -> Result<(), UpdateError>;
type Panic = Option<Box<dyn Any + Send>>;

/// How the elements are divided.
#[derive(Clone, Copy)]
struct Shards {
    owners: Owners,
    /// The bytes of a gradient, and of a weight.
    sizes: [usize; 2],
}

impl Shards {
    /// Windows, counted in elements from a shard's start, that take at most `bytes` of either buffer.
    fn windows(self, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        let step = self.elements_in(bytes);
        self.owners.shard(0).step_by(step).map(move |start| start..start + step)
    }

    fn elements_in(self, bytes: usize) -> usize {
        bytes / self.sizes[0].max(self.sizes[1])
    }

    #[inline]
    fn elements(self, rank: usize, window: &Range<usize>) -> Range<usize> {
        let Range { start, end } = self.owners.shard(rank);
        end.min(start + window.start)..end.min(start + window.end)
    }

    /// Where a rank's window lies among the bytes of the gradients.
    #[inline]
    fn gradients(self, rank: usize, window: &Range<usize>) -> Range<usize> {
        scale(self.elements(rank, window), self.sizes[0])
    }

    /// Where a rank's window lies among the bytes of the weights.
    #[inline]
    fn weights(self, rank: usize, window: &Range<usize>) -> Range<usize> {
        scale(self.elements(rank, window), self.sizes[1])
    }
}

#[inline]
fn scale(elements: Range<usize>, size: usize) -> Range<usize> {
    elements.start * size..elements.end * size
}

/// The user's closure, and what calling it needs.
struct Updater<'a> {
    closure: Closure<'a>,
    panic: &'a mut Panic,
    shards: Shards,
    dtypes: [DType; 2],
    rank: usize,
    call: Call,
}

impl Updater<'_> {
    /// Updates this rank's `window`, whose `reduced` gradients are ready. `weights` is all of them.
    fn apply(
        &mut self,
        health: &Health,
        window: &Range<usize>,
        reduced: &mut [u8],
        weights: &mut [u8],
    ) -> Result<(), Error> {
        let Self { shards, dtypes, rank, call, .. } = *self;
        let range = shards.elements(rank, window);
        if health.has_failed() {
            return Err(health.error(Some(call)));
        } else if range.is_empty() {
            return Ok(());
        }
        if dtypes[0] == DType::Bool {
            reduced.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        let piece = Bytes {
            range: range.clone(),
            shard_start: range.start - window.start,
            dtypes,
            gradients: reduced,
            weights: &mut weights[shards.weights(rank, window)],
        };
        // Caught, so that shared buffers are taken back from peers before anything unwinds.
        let run = || (self.closure)(piece).map_err(|error| error.to_string());
        let (verb, reason) = match catch_unwind(AssertUnwindSafe(run)) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(reason)) => ("failed", reason),
            Err(panic) => ("panicked", message(&**self.panic.insert(panic)).to_owned()),
        };
        let deed = format_args!("{verb} in its update of elements {range:?}: {reason}");
        health.confess(Cause::Aborted, deed);
        Err(health.error(Some(call)))
    }
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// One call's buffers.
struct Operands<'a> {
    gradients: &'a [u8],
    weights: &'a mut [u8],
    /// Room for a window of reduced gradients.
    reduced: &'a mut [u8],
    reducer: &'a Reducer,
}

impl Engine {
    /// If `closure` panics, that is an error, and the payload is left in `panic`.
    pub(crate) fn all_reduce_update(
        &mut self,
        gradients: View<'_>,
        mut weights: ViewMut<'_>,
        op: ReduceOp,
        closure: Closure<'_>,
        panic: &mut Panic,
    ) -> Result<(), Error> {
        let (len, dtypes) = (gradients.len(), [gradients.dtype(), weights.dtype()]);
        let checked = check_len("the buffer of weights", weights.len(), len);
        let reducer = &self.or_refuse(checked.and(self.seat().reducer(dtypes[0], op)))?;
        let call = Call::new(Kind::AllReduceUpdate).of(dtypes[0], len).reducing(op);
        let shards = Shards { owners: Owners::new(len, self.size), sizes: dtypes.map(DType::size) };
        let gradients = gradients.bytes();
        self.operate(call.updating(dtypes[1]), |engine| {
            if len == 0 {
                return engine.run_empty();
            } else if engine.job.options.check_finite {
                engine.check_finite(dtypes[0], gradients, None)?;
            }
            let _updating = Updating::begin(&engine.health);
            let Self { call, pace, rank, size, .. } = *engine;
            let updater = &mut Updater { closure, panic, shards, dtypes, rank, call };
            let mut staging = std::mem::take(&mut engine.staging);
            let room = LINK_WINDOW_BYTES.min(gradients.len());
            staging.resize(staging.len().max(room + LINE), 0);
            let skew = staging.as_ptr().addr().wrapping_neg() % LINE;
            let result = weights.write(|weights| {
                let job = Operands { gradients, weights, reduced: &mut staging[skew..], reducer };
                match &mut engine.direct {
                    Some(direct) => {
                        let context = Context { health: &engine.health, call, pace, rank, size };
                        direct.update(&context, job, updater, &mut engine.pointers)
                    }
                    None if size == 1 => update_alone(&engine.health, job, updater),
                    None => engine.update_over_links(job, updater),
                }
            });
            engine.staging = staging;
            result
        })
    }

    /// Each round is two schedules, which keep their choice of family and their care for hosts.
    fn update_over_links(
        &mut self,
        Operands { gradients, weights, reduced, reducer }: Operands<'_>,
        updater: &mut Updater<'_>,
    ) -> Result<(), Error> {
        let (shards, mut ranges) = (updater.shards, Vec::with_capacity(self.size));
        for window in shards.windows(LINK_WINDOW_BYTES) {
            ranges.clear();
            ranges.extend((0..self.size).map(|rank| shards.gradients(rank, &window)));
            let reduced = &mut reduced[..ranges[self.rank].len()];
            let collective = Collective::ReduceScatter { parts: Parts::Apart(&ranges) };
            let reducer = Some(reducer);
            self.run(Task { collective, reducer, input: gradients, output: reduced })?;

            updater.apply(&self.health, &window, reduced, weights)?;

            ranges.clear();
            ranges.extend((0..self.size).map(|rank| shards.weights(rank, &window)));
            let collective = Collective::AllGather { parts: Parts::Apart(&ranges) };
            self.run(Task { collective, reducer: None, input: &[], output: weights })?;
        }
        Ok(())
    }
}

fn update_alone(
    health: &Health,
    Operands { gradients, weights, reduced, reducer }: Operands<'_>,
    updater: &mut Updater<'_>,
) -> Result<(), Error> {
    let shards = updater.shards;
    shards.windows(FREE_WINDOW_BYTES).try_for_each(|window| {
        let ours = &gradients[shards.gradients(0, &window)];
        let reduced = &mut reduced[..ours.len()];
        reduced.copy_from_slice(ours);
        reducer.finish(reduced);
        updater.apply(health, &window, reduced, weights)
    })
}
