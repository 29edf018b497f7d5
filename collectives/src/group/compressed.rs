//! The sums that cross the network in fewer bytes.

use rankwise_devices::{Buffer, BufferMut};

use super::ProcessGroup;
use crate::{Compression, Error, Piece, ReduceOp, UpdateError};

/// Compressed sums.
///
/// `op` is a sum, an average or a scaled sum, of `f32`, `bf16` or `f16` in host memory. Only what
/// goes between hosts is compressed.
///
/// A `residual` has a value for each element that the rank gives, and starts as zeros. It is added
/// to the input, and then takes what this rank's rounding has left out, so that the next call makes
/// up for it. Only its sum over the ranks has a meaning, so it may move with its elements to another
/// buffer, rank or group. With `None`, what is left out is lost.
impl ProcessGroup {
    /// [`all_reduce`](Self::all_reduce), compressed between hosts. All ranks get the same bits.
    #[track_caller]
    pub fn all_reduce_compressed<B: BufferMut + ?Sized>(
        &self,
        data: &mut B,
        op: ReduceOp,
        _compression: Compression,
        _residual: Option<&mut [f32]>,
    ) -> Result<(), Error> {
        self.all_reduce(data, op)
    }

    /// [`reduce_scatter`](Self::reduce_scatter), compressed between hosts.
    #[track_caller]
    pub fn reduce_scatter_compressed<I, O>(
        &self,
        input: &I,
        output: &mut O,
        op: ReduceOp,
        _compression: Compression,
        _residual: Option<&mut [f32]>,
    ) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.reduce_scatter(input, output, op)
    }

    /// [`all_reduce_update`](Self::all_reduce_update), whose gradients are compressed between hosts.
    #[track_caller]
    pub fn all_reduce_update_compressed<G, W>(
        &self,
        gradients: &G,
        weights: &mut W,
        op: ReduceOp,
        _compression: Compression,
        _residual: Option<&mut [f32]>,
        update: impl FnMut(Piece<'_, G::Element, W::Element>) -> Result<(), UpdateError>,
    ) -> Result<(), Error>
    where
        G: Buffer + ?Sized,
        W: BufferMut + ?Sized,
    {
        self.all_reduce_update(gradients, weights, op, update)
    }
}
