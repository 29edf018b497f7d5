//! Between 16-bit floats and the `f32` in which their partial sums travel. No alignment is needed.

use half::slice::HalfFloatSliceExt;
use rankwise_devices::{DType, bf16, f16};

use super::portable::Scalar;

/// `half` uses the CPU's conversions only on aligned slices, so `f16` goes through the stack.
const BLOCK: usize = 512;

/// `dtype` is `f16` or `bf16`, and `into` is twice as long as `from`.
pub(crate) fn widen(dtype: DType, from: &[u8], into: &mut [u8]) {
    let (from, into) = (from.as_chunks().0, into.as_chunks_mut().0);
    if dtype == DType::BF16 {
        return map(from, into, |it| Scalar::widen(bf16::from_ne_bytes(it)).to_ne_bytes());
    }
    let (mut narrow, mut wide) = ([f16::ZERO; BLOCK], [0.0; BLOCK]);
    for (from, into) in from.chunks(BLOCK).zip(into.chunks_mut(BLOCK)) {
        let (narrow, wide) = (&mut narrow[..from.len()], &mut wide[..from.len()]);
        map(from, narrow, f16::from_ne_bytes);
        narrow.convert_to_f32_slice(wide);
        map(wide, into, f32::to_ne_bytes);
    }
}

/// The reverse of [`widen`]. It rounds to nearest even, as a fold does.
pub(crate) fn narrow(dtype: DType, from: &[u8], into: &mut [u8]) {
    let (from, into) = (from.as_chunks().0, into.as_chunks_mut().0);
    if dtype == DType::BF16 {
        return map(from, into, |it| bf16::narrow(f32::from_ne_bytes(it)).to_ne_bytes());
    }
    let (mut narrow, mut wide) = ([f16::ZERO; BLOCK], [0.0; BLOCK]);
    for (from, into) in from.chunks(BLOCK).zip(into.chunks_mut(BLOCK)) {
        let (narrow, wide) = (&mut narrow[..from.len()], &mut wide[..from.len()]);
        map(from, wide, f32::from_ne_bytes);
        narrow.convert_from_f32_slice(wide);
        map(narrow, into, f16::to_ne_bytes);
    }
}

#[inline(always)]
fn map<A: Copy, B>(from: &[A], into: &mut [B], convert: impl Fn(A) -> B) {
    assert_eq!(from.len(), into.len());
    from.iter().zip(into).for_each(|(from, into)| *into = convert(*from));
}
