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
/// `op` is a sum, an average or a scaled sum, of `f32`, `bf16` or `f16` in host memory. Only data
/// that goes between hosts is compressed. A group on one host gets the exact result and leaves
/// `residual` unchanged, unless it uses [`Transport::Tcp`](crate::Transport::Tcp). All ranks must
/// choose the same [`Compression`]. [`start_task`](Self::start_task) runs these calls in the
/// background.
///
/// A value is rounded twice in an all-reduce, and once in a reduce-scatter or an update, so the
/// error of a mean doesn't grow with the number of ranks. NaNs and infinities arrive in their
/// places, and spoil neither their block nor the residual.
///
/// The `residual` provides error feedback, which training with `Int4` needs. It has one value for
/// each input element, and starts as zeros. A call adds it to the input, and then stores in it what
/// this rank's rounding has left out. With `None`, that remainder is lost, which suits a sum that
/// is not repeated.
///
/// - Only the sum of the residuals over the ranks has a meaning. To resume on another number of
///   ranks, save that sum, and give it to one rank or an equal share to each.
/// - After a failed call the residual is unspecified, so keep a copy if you will repeat the step.
/// - If you discard a result, such as a gradient spike, zero the residual on all ranks.
///
/// [`Options::reproducible`](crate::Options::reproducible) refuses these calls, because their bits
/// depend on which ranks share a host. They connect every pair of hosts. The number of hosts, times
/// the most ranks on one host, may be at most 16,384.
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
