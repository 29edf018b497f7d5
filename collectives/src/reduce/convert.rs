//! Between a dtype and its accumulator, in which partial results are kept. No alignment is needed.

use half::slice::HalfFloatSliceExt;
use rankwise_devices::{DType, bf16, f8e4m3, f8e5m2, f16};

use super::portable::Scalar;
use super::vectors::with_widest_vectors;

/// `half` uses the CPU's conversions only on aligned slices, so `f16` goes through the stack.
const BLOCK: usize = 512;

/// `from` has elements of `dtype`, and `into` room for as many of its accumulator.
pub(crate) fn widen(dtype: DType, from: &[u8], into: &mut [u8]) {
    match dtype.component() {
        DType::F16 => widen_f16(from.as_chunks().0, into.as_chunks_mut().0),
        DType::BF16 => each(from, into, |it| Scalar::widen(bf16::from_ne_bytes(it)).to_ne_bytes()),
        DType::F8E4M3 => each(from, into, |[it]| f8e4m3::from_bits(it).to_f32().to_ne_bytes()),
        DType::F8E5M2 => each(from, into, |[it]| f8e5m2::from_bits(it).to_f32().to_ne_bytes()),
        _ => by_value((dtype, from), (dtype.accumulator(), into)),
    }
}

/// The reverse of [`widen`]. It rounds to nearest even, as a fold does.
pub(crate) fn narrow(dtype: DType, from: &[u8], into: &mut [u8]) {
    let wide = f32::from_ne_bytes;
    match dtype.component() {
        DType::F16 => narrow_f16(from.as_chunks().0, into.as_chunks_mut().0),
        DType::BF16 => each(from, into, |it| bf16::narrow(wide(it)).to_ne_bytes()),
        DType::F8E4M3 => each(from, into, |it| [f8e4m3::from_f32(wide(it)).to_bits()]),
        DType::F8E5M2 => each(from, into, |it| [f8e5m2::from_f32(wide(it)).to_bits()]),
        _ => by_value((dtype.accumulator(), from), (dtype, into)),
    }
}

fn widen_f16(from: &[[u8; 2]], into: &mut [[u8; 4]]) {
    let (mut narrow, mut wide) = ([f16::ZERO; BLOCK], [0.0; BLOCK]);
    for (from, into) in from.chunks(BLOCK).zip(into.chunks_mut(BLOCK)) {
        let (narrow, wide) = (&mut narrow[..from.len()], &mut wide[..from.len()]);
        map(from, narrow, f16::from_ne_bytes);
        narrow.convert_to_f32_slice(wide);
        map(wide, into, f32::to_ne_bytes);
    }
}

fn narrow_f16(from: &[[u8; 4]], into: &mut [[u8; 2]]) {
    let (mut narrow, mut wide) = ([f16::ZERO; BLOCK], [0.0; BLOCK]);
    for (from, into) in from.chunks(BLOCK).zip(into.chunks_mut(BLOCK)) {
        let (narrow, wide) = (&mut narrow[..from.len()], &mut wide[..from.len()]);
        map(from, wide, f32::from_ne_bytes);
        narrow.convert_from_f32_slice(wide);
        map(narrow, into, f16::to_ne_bytes);
    }
}

/// Slow, but right for any dtype.
fn by_value((source, from): (DType, &[u8]), (target, into): (DType, &mut [u8])) {
    for (from, into) in from.chunks_exact(source.size()).zip(into.chunks_exact_mut(target.size())) {
        target.write(source.read(from), into);
    }
}

#[inline(always)]
fn each<const A: usize, const B: usize>(
    from: &[u8],
    into: &mut [u8],
    convert: impl Fn([u8; A]) -> [u8; B],
) {
    with_widest_vectors(
        #[inline(always)]
        || map(from.as_chunks().0, into.as_chunks_mut().0, convert),
    );
}

#[inline(always)]
fn map<A: Copy, B>(from: &[A], into: &mut [B], convert: impl Fn(A) -> B) {
    assert_eq!(from.len(), into.len());
    for (from, into) in from.iter().zip(into) {
        *into = convert(*from);
    }
}
