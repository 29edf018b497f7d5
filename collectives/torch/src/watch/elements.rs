//! A tensor that Python passes by its address, and the quick look at one.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use rankwise_devices::{DType, DeviceId, Layout, Stream, TensorRef};
use rankwise_watch::inspect::{NonFinite, find_non_finite, is_finite};

use crate::arrays::refusal;
use crate::optim::share;

/// What a thread takes at a time, which must be worth its start.
const BLOCK_BYTES: usize = 4 << 20;
const DTYPES: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

type Span = (usize, usize, usize);

/// The address, dtype, shape and strides of a tensor, which its caller keeps during the call.
#[derive(FromPyObject)]
pub(super) struct Elements(usize, PyBackedStr, Vec<usize>, Vec<usize>);

impl Elements {
    pub(super) fn tensor(&self) -> PyResult<TensorRef<'_>> {
        self.tensor_on(None)
    }

    /// With a `stream` it is on that GPU, and the caller has waited for whatever writes it.
    pub(super) fn tensor_on<'a>(&'a self, stream: Option<&'a Stream>) -> PyResult<TensorRef<'a>> {
        let Self(address, dtype, shape, strides) = self;
        let dtype: DType = dtype.parse().map_err(refusal)?;
        let layout = Layout::new(shape, strides, 0).map_err(refusal)?;
        let (start, bytes) =
            (ptr::with_exposed_provenance(*address), layout.span().end * dtype.size());
        // SAFETY: only this package makes these, and it keeps to the above.
        let tensor = unsafe {
            match stream {
                Some(stream) => TensorRef::from_raw_parts_on(stream, start, bytes, dtype, layout),
                None => TensorRef::from_raw_parts(DeviceId::Cpu, start, bytes, dtype, layout),
            }
        };
        tensor.map_err(refusal)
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
pub(super) fn grade(tensor: Elements) -> PyResult<u8> {
    let found = find_non_finite(tensor.sorted().tensor()?).map_err(refusal)?;
    Ok(if found == NonFinite::NEGATIVE { 1 } else { 2 * u8::from(found.any()) })
}

/// Each span is an address, a length in bytes and a place in [`DTYPES`], of memory that the caller
/// keeps during the call. `threads` says how many may be used.
#[pyfunction]
pub(super) fn are_finite(spans: Vec<Span>, threads: &Bound<'_, PyAny>) -> PyResult<bool> {
    let bytes: usize = spans.iter().map(|it| it.1).sum();
    let count = if bytes < 2 * BLOCK_BYTES { 1 } else { threads.call0()?.extract()? };
    if count == 1 {
        return Ok(spans.into_iter().all(is_span_finite));
    }
    let blocks = Vec::from_iter(spans.into_iter().flat_map(|(address, len, dtype)| {
        let starts = (0..len).step_by(BLOCK_BYTES);
        starts.map(move |start| (address + start, BLOCK_BYTES.min(len - start), dtype))
    }));
    let so_far = AtomicBool::new(true);
    share(blocks.len(), bytes, count.min(bytes / BLOCK_BYTES), |block| {
        so_far.fetch_and(is_span_finite(blocks[block]), Ordering::Relaxed);
    });
    Ok(so_far.into_inner())
}

/// One that can't be read counts as not finite, so that a closer look says why.
fn is_span_finite((address, len, dtype): Span) -> bool {
    let Some(&dtype) = DTYPES.get(dtype) else { return false };
    let tensor = Layout::contiguous(&[len / dtype.size()]).and_then(|layout| {
        let start = ptr::with_exposed_provenance(address);
        // SAFETY: only this package makes spans, and it keeps to what `are_finite` says.
        unsafe { TensorRef::from_raw_parts(DeviceId::Cpu, start, len, dtype, layout) }
    });
    len == 0 || tensor.and_then(is_finite).unwrap_or(false)
}
