//! A tensor that Python passes by its address, and the quick look at one.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use rankwise_devices::{DType, DeviceId, Layout, TensorRef};
use rankwise_watch::inspect::{NonFinite, Statistics, is_finite};

use crate::arrays::refusal;
use crate::optim::share;

/// How many elements a thread takes at a time, which must be worth its start.
const BLOCK: usize = 1 << 20;

/// The address, dtype, shape and strides of a tensor, which its caller keeps during the call.
#[derive(FromPyObject)]
pub(super) struct Elements(usize, PyBackedStr, Vec<usize>, Vec<usize>);

impl Elements {
    pub(super) fn tensor(&self) -> PyResult<TensorRef<'_>> {
        self.tensor_on(DeviceId::Cpu)
    }

    pub(super) fn tensor_on(&self, device: DeviceId) -> PyResult<TensorRef<'_>> {
        let Self(address, dtype, shape, strides) = self;
        let dtype: DType = dtype.parse().map_err(refusal)?;
        let layout = Layout::new(shape, strides, 0).map_err(refusal)?;
        let (start, bytes) =
            (ptr::with_exposed_provenance(*address), layout.span().end * dtype.size());
        // SAFETY: only this package makes these, and it keeps to the above.
        unsafe { TensorRef::from_raw_parts(device, start, bytes, dtype, layout) }.map_err(refusal)
    }

    /// The same elements once each, in the order of their addresses.
    fn sorted(self) -> Self {
        let Self(address, dtype, shape, strides) = self;
        let mut axes = Vec::from_iter(shape.into_iter().zip(strides).filter(|it| it.1 > 0));
        axes.sort_by_key(|it| Reverse(it.1));
        let (shape, strides) = axes.into_iter().unzip();
        Self(address, dtype, shape, strides)
    }
}

/// 0 if all is finite, 1 if there are only the negative infinities of a mask, and otherwise 2.
#[pyfunction]
pub(super) fn scan(tensor: Elements, threads: usize) -> PyResult<u8> {
    let elements = tensor.sorted();
    let tensor = elements.tensor()?;
    let len = tensor.layout().len();
    if threads < 2 || len < 2 * BLOCK || !tensor.layout().is_contiguous() {
        return grade(tensor).map_err(refusal);
    }
    let (worst, blocks) = (AtomicU8::new(0), len.div_ceil(BLOCK));
    share(blocks, len, threads, |block| {
        let layout = Layout::contiguous(&[BLOCK.min(len - block * BLOCK)]);
        let piece = layout.and_then(|it| tensor.with_layout(it.with_offset(block * BLOCK)?));
        // The probe then looks for itself.
        worst.fetch_max(piece.and_then(grade).unwrap_or(2), Ordering::Relaxed);
    });
    Ok(worst.into_inner())
}

fn grade(tensor: TensorRef<'_>) -> rankwise_devices::Result<u8> {
    if is_finite(tensor)? {
        return Ok(0);
    }
    Ok(if Statistics::of(tensor)?.non_finite() == NonFinite::NEGATIVE { 1 } else { 2 })
}
