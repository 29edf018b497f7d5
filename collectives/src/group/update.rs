//! The all-reduce that updates weights on its way.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::resume_unwind;

use rankwise_devices::{Buffer, BufferMut, View, ViewMut};

use super::ProcessGroup;
use crate::carrier::{Closure, Panic, Update};
use crate::compression::Lossy;
use crate::device::Operands;
use crate::engine::{Carriers, Engine};
use crate::kind::Kind;
use crate::operation::{check_len, pair, reducer};
use crate::queue::scope;
use crate::update::Bytes;
use crate::{ArgumentError, Call, Error, Piece, ReduceOp, UpdateError, Work, shard};

/// How the gradients are reduced.
type Sum<'a> = (ReduceOp, Option<Lossy<'a>>);

/// An optimiser's step inside the all-reduce.
impl ProcessGroup {
    /// The elements that this rank owns out of `len`: its [`shard`].
    pub fn shard(&self, len: usize) -> Range<usize> {
        shard(len, self.rank, self.size())
    }

    /// Reduces all ranks' `gradients`, lets each rank `update` the weights that it owns, and gives
    /// every rank all the new `weights`.
    ///
    /// `update` gets this rank's [`shard`](Self::shard) in [`Piece`]s, in order, each while it is
    /// still in the cache. So a rank does 1/N of an optimiser's work, and keeps 1/N of its state.
    /// The buffers have one length, but may differ in dtype, and lie in host memory. `gradients` is
    /// only read, and what a rank's `weights` held outside its shard doesn't matter.
    ///
    /// The call sends as many bytes as an all-reduce. A piece has at most 512 KiB, and an empty shard
    /// has none. Either buffer may be a [`SharedBuffer`](crate::SharedBuffer). Over shared memory, or
    /// with [`reproducible`](crate::Options::reproducible), the reduced gradients have the bits of
    /// [`all_reduce`](Self::all_reduce). Otherwise the order of their sum may differ from that one's.
    ///
    /// ```
    /// use rankwise_collectives::{ProcessGroup, ReduceOp};
    ///
    /// let world = ProcessGroup::from_env()?;
    /// let (gradients, mut weights) = (vec![2.0f32; 1000], vec![1.0f32; 1000]);
    /// let mut momentum = vec![0.0; world.shard(1000).len()];
    /// world.all_reduce_update(&gradients, &mut weights, ReduceOp::Avg, |piece| {
    ///     let momentum = &mut momentum[piece.range_in_shard()];
    ///     let (gradients, weights) = piece.into_slices();
    ///     for ((weight, momentum), gradient) in weights.iter_mut().zip(momentum).zip(gradients) {
    ///         *momentum = 0.9 * *momentum + gradient;
    ///         *weight -= 0.25 * *momentum;
    ///     }
    ///     Ok(())
    /// })?;
    /// assert_eq!(weights, [0.5; 1000]);
    /// # Ok::<(), rankwise_collectives::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `update` fails or panics, the group fails with an error that names this rank, and a panic
    /// then goes on here. After any failure some weights may be new and others old. A collective of
    /// this group inside `update` is refused.
    ///
    /// Ranks that differ in length, dtype or `op` get a mismatch before any `update` is called. A rank
    /// that owns elements and whose `update` was never called still has its old weights, unless they
    /// are in a shared buffer.
    #[track_caller]
    pub fn all_reduce_update<G, W>(
        &self,
        gradients: &G,
        weights: &mut W,
        op: ReduceOp,
        update: impl FnMut(Piece<'_, G::Element, W::Element>) -> Result<(), UpdateError>,
    ) -> Result<(), Error>
    where
        G: Buffer + ?Sized,
        W: BufferMut + ?Sized,
    {
        self.update(gradients, weights, (op, None), update)
    }

    #[track_caller]
    pub(super) fn update<G, W>(
        &self,
        gradients: &G,
        weights: &mut W,
        sum: Sum<'_>,
        mut update: impl FnMut(Piece<'_, G::Element, W::Element>) -> Result<(), UpdateError>,
    ) -> Result<(), Error>
    where
        G: Buffer + ?Sized,
        W: BufferMut + ?Sized,
    {
        let both = &mut (gradients, weights);
        if let Some(operands) = Operands::of(&mut pair(both)) {
            return self.with_engine(|engine| Err(engine.refuse(operands.not_on_host())));
        }
        let (views, mut panic) = ((both.0.view(), both.1.view_mut()), None);
        let update = &mut |bytes: Bytes<'_>| update(Piece { bytes, elements: PhantomData });
        let result = self.with_engine(|engine| run(engine, views, sum, update, &mut panic));
        panic.map_or(result, |panic| resume_unwind(panic))
    }

    /// Starts [`all_reduce_update`](Self::all_reduce_update). `update` runs on the group's thread, or
    /// on one that waits, and is given `state`. A panic in it is an error of the [`Work`].
    #[track_caller]
    pub fn start_all_reduce_update<G, W, S>(
        &self,
        gradients: G,
        mut weights: W,
        state: S,
        op: ReduceOp,
        mut update: impl FnMut(&mut S, Piece<'_, G::Element, W::Element>) -> Result<(), UpdateError>
        + Send
        + 'static,
    ) -> Work<(G, W, S)>
    where
        G: Buffer + Send + 'static,
        W: BufferMut + Send + 'static,
        S: Send + 'static,
    {
        if let Some(operands) = Operands::of(&mut pair(&mut (&gradients, &mut weights))) {
            let refuse =
                move |engine: &mut Engine, _: &mut _| Err(engine.refuse(operands.not_on_host()));
            return self.start_with_engine((gradients, weights, state), 0, refuse);
        }
        let (bytes, all) = (gradients.view().bytes().len(), (gradients, weights, state));
        self.start_with_engine(all, bytes, move |engine, (gradients, weights, state)| {
            let update =
                &mut |bytes: Bytes<'_>| update(state, Piece { bytes, elements: PhantomData });
            run(engine, (G::view(gradients), weights.view_mut()), (op, None), update, &mut None)
        })
    }
}

/// If `closure` panics, that is an error, and the payload is left in `panic`.
fn run(
    engine: &mut Engine,
    (gradients, mut weights): (View<'_>, ViewMut<'_>),
    (op, lossy): Sum<'_>,
    closure: Closure<'_>,
    panic: &mut Panic,
) -> Result<(), Error> {
    let (len, dtypes) = (gradients.len(), [gradients.dtype(), weights.dtype()]);
    let checked = check_len("the buffer of weights", weights.len(), len);
    let reducer = &engine.or_refuse(checked.and(reducer(dtypes[0], op, engine.size)))?;
    let call = Call::new(Kind::AllReduceUpdate).of(dtypes[0], len).reducing(op).updating(dtypes[1]);
    lossy.iter().try_for_each(|lossy| engine.check_lossy(lossy, op, dtypes[0], len))?;
    let call = call.compressed(lossy.as_ref().map(|it| it.compression));
    engine.operate(call, |context, Carriers { host, scratch, .. }| {
        if context.checks_finite {
            context.check_finite(dtypes[0], gradients.bytes(), 0, None)?;
        }
        weights.write(|weights| {
            let (gradients, weights) = ((gradients.bytes(), reducer), (weights, dtypes[1]));
            let update = Update::new(context, gradients, weights, scratch, closure, panic);
            let refusal = ArgumentError::InsideUpdate;
            scope::enter(context.health, refusal, &mut None, || host.update(context, update, lossy))
        })
    })
}
