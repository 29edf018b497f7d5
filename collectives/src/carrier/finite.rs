//! The optional search for NaNs and infinities in what a reduction is fed.

use std::sync::atomic::{AtomicBool, Ordering};

use rankwise_devices::DType;

use super::interface::Context;
use crate::reduce::first_not_finite;
use crate::{Cause, Error};

/// A scaler halves its scale at each overflow. From the usual start, this takes 27 in a row.
const LEAST_LOSS_SCALE: f64 = 1.0 / 1024.0;

static EXPECTS_OVERFLOW: AtomicBool = AtomicBool::new(false);

/// Whether gradients that are not finite are normal under this loss scale. Once it has fallen below
/// 2⁻¹⁰, the scale is not their cause.
pub fn expects_overflow(loss_scale: f64) -> bool {
    loss_scale >= LEAST_LOSS_SCALE
}

/// Says what this process has multiplied its loss by, or `None` once the step is over. While that
/// [expects overflows](expects_overflow), [`check_finite`](crate::Options::check_finite) lets them pass.
pub fn set_loss_scale(loss_scale: Option<f64>) {
    EXPECTS_OVERFLOW.store(loss_scale.is_some_and(expects_overflow), Ordering::Relaxed);
}

impl Context<'_> {
    /// Fails the group if `bytes` holds a non-finite element. They start at byte `offset` of a
    /// tensor, which is `tensor` of a list if given.
    #[cold]
    pub(crate) fn check_finite(
        &self,
        dtype: DType,
        bytes: &[u8],
        offset: usize,
        tensor: Option<usize>,
    ) -> Result<(), Error> {
        if EXPECTS_OVERFLOW.load(Ordering::Relaxed) {
            return Ok(());
        }
        let Some((index, value)) = first_not_finite(dtype, bytes) else { return Ok(()) };
        let (index, sequence, call) =
            (offset / dtype.size() + index, self.call.sequence(), self.call);
        let place = tensor.map_or(String::new(), |tensor| format!(" of tensor {tensor}"));
        let did =
            format_args!("fed {value} at index {index}{place} to operation {sequence}, {call}");
        Err(self.fail(Cause::NotFinite, did))
    }
}
