//! The optional search for NaNs and infinities in what a reduction is fed.

use rankwise_devices::DType;

use super::interface::Context;
use crate::reduce::first_not_finite;
use crate::{Cause, Error};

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
        let Some((index, value)) = first_not_finite(dtype, bytes) else { return Ok(()) };
        let (index, sequence, call) =
            (offset / dtype.size() + index, self.call.sequence(), self.call);
        let place = tensor.map_or(String::new(), |tensor| format!(" of tensor {tensor}"));
        let did =
            format_args!("fed {value} at index {index}{place} to operation {sequence}, {call}");
        Err(self.fail(Cause::NotFinite, did))
    }
}
