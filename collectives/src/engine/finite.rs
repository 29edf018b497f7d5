//! The optional search for NaNs and infinities in what a reduction is fed.

use rankwise_devices::DType;

use super::Engine;
use crate::reduce::first_not_finite;
use crate::{Cause, Error};

impl Engine {
    /// Fails the group if `bytes`, which is `tensor` of a list if given, holds a non-finite element.
    #[cold]
    pub(super) fn check_finite(
        &self,
        dtype: DType,
        bytes: &[u8],
        tensor: Option<usize>,
    ) -> Result<(), Error> {
        self.check_finite_from(0, dtype, bytes, tensor)
    }

    /// The same for a piece that starts at element `first`.
    #[cold]
    pub(super) fn check_finite_from(
        &self,
        first: usize,
        dtype: DType,
        bytes: &[u8],
        tensor: Option<usize>,
    ) -> Result<(), Error> {
        let Some((index, value)) = first_not_finite(dtype, bytes) else { return Ok(()) };
        let (index, sequence, call) = (first + index, self.call.sequence(), self.call);
        let place = tensor.map_or(String::new(), |tensor| format!(" of tensor {tensor}"));
        let deed = format!("fed {value} at index {index}{place} to operation {sequence}, {call}");
        Err(self.give_up(Cause::NotFinite, deed))
    }
}
