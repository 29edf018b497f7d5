//! The arguments `compress` and `residual` of a sum.

use pyo3::prelude::*;
use rankwise_collectives::{BufferMut, Compression};

use super::arguments::{Argument, Compress};
use super::collectives::{Arrays, Call};
use super::errors::refusal;
use super::memory::Array;
use super::process_group::PyGroup;

/// A sum's output, with its compression and its residual if it has them.
pub(super) struct Summed {
    arrays: [Array; 2],
    compression: Option<Compression>,
    has_residual: bool,
}

impl Arrays for Summed {
    #[inline]
    fn all(&self) -> &[Array] {
        &self.arrays[..=usize::from(self.has_residual)]
    }

    #[inline]
    fn all_mut(&mut self) -> &mut [Array] {
        &mut self.arrays[..=usize::from(self.has_residual)]
    }
}

impl Summed {
    /// Lends the output, and unless the sum is exact, its compression and its residual.
    #[inline]
    pub(super) fn lend<R>(
        &mut self,
        sum: impl FnOnce(&mut Array, Option<(Compression, Option<&mut [f32]>)>) -> R,
    ) -> R {
        let [output, residual] = &mut self.arrays;
        match self.compression {
            Some(form) if self.has_residual => residual.view_mut().write(|bytes| {
                // Only an empty one can lack the alignment.
                let values = bytemuck::try_cast_slice_mut(bytes).unwrap_or_default();
                sum(output, Some((form, Some(values))))
            }),
            form => sum(output, form.map(|form| (form, None))),
        }
    }
}

impl Call {
    #[inline]
    pub(super) fn summed(
        &mut self,
        input: Option<&Array>,
        output: Array,
        compress: Compress,
        residual: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Summed> {
        let compression = compress.map(|it| it.get("compress")).transpose()?;
        let Some(residual) = residual else {
            let arrays = [output, Array::absent()];
            return Ok(Summed { arrays, compression, has_residual: false });
        };
        if compression.is_none() {
            return Err(refusal(
                "a residual needs compress, since an exact sum leaves nothing out",
            ));
        }
        let residual = self.holds.take_floats(residual, "the residual")?;
        if input.into_iter().chain([&output]).any(|it| it.overlaps(&residual)) {
            return Err(refusal("the residual shares memory with another array of the call"));
        }
        Ok(Summed { arrays: [output, residual], compression, has_residual: true })
    }
}

/// The name of a compression as the library prints it. Anything else is refused.
#[pyfunction]
pub(super) fn compression_name(compress: Argument<Compression>) -> PyResult<String> {
    Ok(compress.get("compress")?.to_string())
}

/// Whether compression changes anything in this group.
#[pyfunction]
pub(super) fn spans_hosts(group: &Bound<'_, PyGroup>) -> bool {
    PyGroup::shared(group).spans_hosts()
}
