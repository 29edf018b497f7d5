//! Whether a tensor has a NaN or an infinity, at the speed at which it can be read.

use rankwise_devices::simd::widest;
use rankwise_devices::{DType, DeviceId, Result, TensorRef};

use super::non_finite::NonFinite;
use super::pieces::for_each_piece;

const PIECE_BYTES: usize = 4 << 20;
/// A core gets more from memory on several streams than on one.
const STREAMS: usize = 4;

/// Which kinds of element a tensor has that are not finite.
///
/// # Errors
/// If it can't be read.
pub fn find_non_finite(tensor: TensorRef<'_>) -> Result<NonFinite> {
    let mut found = NonFinite::default();
    let Some(dtype) = tensor.element_type().dtype().map(DType::component) else { return Ok(found) };
    if !is_finite(tensor)? {
        for_each_piece(tensor, true, PIECE_BYTES, |piece| {
            piece.bytes().map(|bytes| add_non_finite(bytes, dtype, &mut found))
        })?;
    }
    Ok(found)
}

/// Whether a tensor has no NaN and no infinity.
///
/// # Errors
/// If it can't be read.
#[inline]
pub fn is_finite(tensor: TensorRef<'_>) -> Result<bool> {
    let parts = tensor.element_type().dtype().map(DType::component);
    let Some(dtype) = parts.filter(|dtype| dtype.is_float()) else { return Ok(true) };
    if tensor.device() == DeviceId::Cpu && tensor.layout().is_contiguous() {
        return Ok(are_finite(tensor.bytes()?, dtype));
    }
    let mut so_far = true;
    for_each_piece(tensor, true, PIECE_BYTES, |piece| {
        piece.bytes().map(|bytes| so_far &= are_finite(bytes, dtype))
    })?;
    Ok(so_far)
}

/// In a word of elements: the bits of their exponents, the lowest of those, and their signs.
fn masks(dtype: DType) -> (u64, u64, u64) {
    match dtype {
        // It has no infinity, so all its bits but the sign must be set.
        DType::F8E4M3 => (0x7f7f_7f7f_7f7f_7f7f, 0x0101_0101_0101_0101, 0x8080_8080_8080_8080),
        DType::F8E5M2 => (0x7c7c_7c7c_7c7c_7c7c, 0x0404_0404_0404_0404, 0x8080_8080_8080_8080),
        DType::F16 => (0x7c00_7c00_7c00_7c00, 0x0400_0400_0400_0400, 0x8000_8000_8000_8000),
        DType::BF16 => (0x7f80_7f80_7f80_7f80, 0x0080_0080_0080_0080, 0x8000_8000_8000_8000),
        DType::F32 => (0x7f80_0000_7f80_0000, 0x0080_0000_0080_0000, 0x8000_0000_8000_0000),
        _ => (0x7ff0 << 48, 0x0010 << 48, 0x8000 << 48),
    }
}

/// Adding 1 to an exponent carries into the sign bit only if it is all ones. That needs no
/// comparison, and works on a word of several elements at once.
fn are_finite(bytes: &[u8], dtype: DType) -> bool {
    let (exponents, ones, signs) = masks(dtype);
    let (words, last) = words(bytes);
    let len = words.len() / STREAMS;
    let streams: [_; STREAMS] = std::array::from_fn(|it| &words[it * len..][..len]);
    let carries = widest(
        #[inline(always)]
        || {
            let carry = |word: &[u8; 8]| (u64::from_ne_bytes(*word) & exponents).wrapping_add(ones);
            let mut carries = carry(&last);
            let [a, b, c, d] = streams;
            for (((a, b), c), d) in a.iter().zip(b).zip(c).zip(d) {
                carries |= carry(a) | carry(b) | carry(c) | carry(d);
            }
            words[STREAMS * len..].iter().fold(carries, |carries, word| carries | carry(word))
        },
    );
    carries & signs == 0
}

/// In the same way, adding a full mantissa to a magnitude carries only if it is above infinity's.
fn add_non_finite(bytes: &[u8], dtype: DType, found: &mut NonFinite) {
    let (exponents, ones, signs) = masks(dtype);
    let above = if dtype == DType::F8E4M3 { ones } else { !(exponents | signs) };
    let (words, last) = words(bytes);
    let [nan, positive, negative] = widest(
        #[inline(always)]
        || {
            let kinds = |word: &[u8; 8]| {
                let word = u64::from_ne_bytes(*word);
                let nan = (word & !signs).wrapping_add(above);
                let infinite = (word & exponents).wrapping_add(ones) & !nan;
                [nan, infinite & !word, infinite & word]
            };
            let mut all = kinds(&last);
            for [nan, positive, negative] in words.iter().map(kinds) {
                all = [all[0] | nan, all[1] | positive, all[2] | negative];
            }
            all
        },
    );
    found.nan |= nan & signs != 0;
    found.positive |= positive & signs != 0;
    found.negative |= negative & signs != 0;
}

/// The whole words, and the rest with zeros after it.
fn words(bytes: &[u8]) -> (&[[u8; 8]], [u8; 8]) {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    (words, last)
}
