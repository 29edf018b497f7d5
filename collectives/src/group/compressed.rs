//! The sums that cross the network in fewer bytes.

use rankwise_devices::{Buffer, BufferMut};

use super::ProcessGroup;
use crate::compression::Lossy;
use crate::device::Operands;
use crate::kind::Kind;
use crate::operation::{Buffers, one, pair};
use crate::site::Caller;
use crate::{Compression, Error, Piece, ReduceOp, UpdateError};

/// Compressed sums.
///
/// `op` is a sum, an average or a scaled sum, of `f32`, `bf16` or `f16` in host memory. Only what
/// goes between hosts is compressed, so a group on one host gets the exact result and leaves `residual` as it is.
///
/// A `residual` has a value for each element that the rank gives, and starts as zeros. It is added
/// to the input, and then takes what this rank's rounding has left out, so that the next call makes
/// up for it. Only its sum over the ranks has a meaning, so it may move with its elements to another
/// buffer, rank or group. With `None`, what is left out is lost. After a failure it is as unspecified as the output.
///
/// [`start_task`](Self::start_task) runs these in the background.
impl ProcessGroup {
    /// Whether compression changes anything, so that a residual is worth its memory. Ranks of one
    /// host that can't share memory count as separate hosts. All ranks give the same answer.
    pub fn spans_hosts(&self) -> bool {
        self.size() > 1 && !self.job.all_share_memory(self.world_ranks())
    }

    /// [`all_reduce`](Self::all_reduce), compressed between hosts. All ranks get the same bits.
    #[track_caller]
    pub fn all_reduce_compressed<B: BufferMut + ?Sized>(
        &self,
        mut data: &mut B,
        op: ReduceOp,
        compression: Compression,
        residual: Option<&mut [f32]>,
    ) -> Result<(), Error> {
        self.run_compressed((Kind::AllReduce, op), one(&mut data), Lossy { compression, residual })
    }

    /// [`reduce_scatter`](Self::reduce_scatter), compressed between hosts.
    #[track_caller]
    pub fn reduce_scatter_compressed<I, O>(
        &self,
        input: &I,
        output: &mut O,
        op: ReduceOp,
        compression: Compression,
        residual: Option<&mut [f32]>,
    ) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let lossy = Lossy { compression, residual };
        self.run_compressed((Kind::ReduceScatter, op), pair(&mut (input, output)), lossy)
    }

    /// [`all_reduce_update`](Self::all_reduce_update), whose gradients are compressed between hosts.
    /// The new weights travel exactly.
    #[track_caller]
    pub fn all_reduce_update_compressed<G, W>(
        &self,
        gradients: &G,
        weights: &mut W,
        op: ReduceOp,
        compression: Compression,
        residual: Option<&mut [f32]>,
        update: impl FnMut(Piece<'_, G::Element, W::Element>) -> Result<(), UpdateError>,
    ) -> Result<(), Error>
    where
        G: Buffer + ?Sized,
        W: BufferMut + ?Sized,
    {
        self.update(gradients, weights, (op, Some(Lossy { compression, residual })), update)
    }

    #[track_caller]
    fn run_compressed(
        &self,
        sum: (Kind, ReduceOp),
        mut buffers: Buffers<'_, impl Buffer, impl BufferMut>,
        lossy: Lossy<'_>,
    ) -> Result<(), Error> {
        if let Some(operands) = Operands::of(&mut buffers) {
            return self.with_engine(|engine| Err(engine.refuse(operands.not_on_host())));
        }
        let _caller = Caller::here().enter();
        buffers
            .with_views(|views| self.with_engine(|engine| engine.run_compressed(sum, views, lossy)))
    }
}
