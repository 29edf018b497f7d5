//! `f32` values as 8-bit or 4-bit integers, in blocks that each start with a scale.
//!
//! A value is its integer times the scale. A negative scale marks a block with a NaN or an infinity:
//! there the least integer is NaN and the next two outermost are the infinities, so each such value
//! keeps its place and spoils no other. No alignment is needed.

use rankwise_devices::float_mode;

use super::vectors::with_widest_vectors;

/// The values that share a scale.
pub(crate) const BLOCK: usize = 128;
const SCALE_BYTES: usize = size_of::<f32>();
/// Added to a small float, it leaves the nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

type Value = [u8; 4];

/// Blocks of integers of `BITS` bits, which is 8 or 4.
#[derive(Debug)]
pub(crate) struct Blocks<const BITS: usize>;

impl<const BITS: usize> Blocks<BITS> {
    const TOP: i8 = i8::MAX >> (8 - BITS);
    const BLOCK_BYTES: usize = SCALE_BYTES + BLOCK * BITS / 8;

    pub(crate) fn encoded_len(values: usize) -> usize {
        values.div_ceil(BLOCK) * SCALE_BYTES + (values * BITS).div_ceil(8)
    }

    pub(crate) fn encode(values: &[u8], encoded: &mut [u8]) {
        let (whole, rest) = values.as_chunks().0.as_chunks::<BLOCK>();
        let (blocks, last) = encoded.split_at_mut(whole.len() * Self::BLOCK_BYTES);
        vectorised(
            #[inline(always)]
            || {
                for (values, block) in whole.iter().zip(blocks.chunks_exact_mut(Self::BLOCK_BYTES))
                {
                    Self::encode_block(values, block);
                }
                Self::encode_block(rest, last);
            },
        );
    }

    pub(crate) fn decode(encoded: &[u8], values: &mut [u8]) {
        let (whole, rest) = values.as_chunks_mut().0.as_chunks_mut::<BLOCK>();
        let (blocks, last) = encoded.split_at(whole.len() * Self::BLOCK_BYTES);
        vectorised(
            #[inline(always)]
            || {
                for (values, block) in whole.iter_mut().zip(blocks.chunks_exact(Self::BLOCK_BYTES))
                {
                    Self::decode_block(block, values);
                }
                Self::decode_block(last, rest);
            },
        );
    }

    #[inline(always)]
    fn encode_block(values: &[Value], block: &mut [u8]) {
        let Some((head, bytes)) = block.split_first_chunk_mut() else { return };
        // The bits of magnitudes are in their order, with NaN last, and integers vectorise.
        let magnitudes = values.iter().map(|&it| f32::from_ne_bytes(it).abs().to_bits());
        let largest = f32::from_bits(magnitudes.fold(0, u32::max));
        if !largest.is_finite() {
            return Self::encode_marked(values, head, bytes);
        }
        let scale = scale_for(largest, Self::TOP);
        let inverse = scale.recip();
        *head = scale.to_le_bytes();
        Self::pack(values, bytes, |value| round(value * inverse));
    }

    #[cold]
    fn encode_marked(values: &[Value], head: &mut Value, bytes: &mut [u8]) {
        let magnitudes = values.iter().map(|&it| f32::from_ne_bytes(it).abs());
        let largest = magnitudes.filter(|it| it.is_finite()).fold(0.0, f32::max);
        let scale = scale_for(largest, Self::TOP - 1);
        *head = (-scale).to_le_bytes();
        Self::pack(values, bytes, |value| match value {
            f32::INFINITY => Self::TOP,
            f32::NEG_INFINITY => -Self::TOP,
            _ if value.is_nan() => -Self::TOP - 1,
            _ => round(value / scale),
        });
    }

    #[inline(always)]
    fn decode_block(block: &[u8], values: &mut [Value]) {
        let Some((&head, bytes)) = block.split_first_chunk() else { return };
        let scale = f32::from_le_bytes(head);
        if scale < 0.0 {
            return Self::decode_marked(bytes, -scale, values);
        }
        Self::unpack(bytes, values, |integer| integer as f32 * scale);
    }

    #[cold]
    fn decode_marked(bytes: &[u8], scale: f32, values: &mut [Value]) {
        Self::unpack(bytes, values, |integer| match integer.abs() - i32::from(Self::TOP) {
            1 => f32::NAN,
            0 => integer as f32 * f32::INFINITY,
            _ => integer as f32 * scale,
        });
    }

    /// With 4 bits, the first half of the values has the low nibbles and the second the high ones.
    #[inline(always)]
    fn pack(values: &[Value], bytes: &mut [u8], integer: impl Fn(f32) -> i8) {
        let bits = |value: &Value| integer(f32::from_ne_bytes(*value)) as u8;
        let (low, high) = values.split_at(bytes.len());
        for (byte, value) in bytes.iter_mut().zip(low) {
            *byte = bits(value) & u8::MAX >> (8 - BITS);
        }
        for (byte, value) in bytes.iter_mut().zip(high) {
            *byte |= bits(value) << 4;
        }
    }

    #[inline(always)]
    fn unpack(bytes: &[u8], values: &mut [Value], value: impl Fn(i32) -> f32) {
        let (low, high) = values.split_at_mut(bytes.len());
        for (into, &byte) in low.iter_mut().zip(bytes) {
            *into = value(i32::from(byte) << (32 - BITS) >> (32 - BITS)).to_ne_bytes();
        }
        for (into, &byte) in high.iter_mut().zip(bytes) {
            *into = value(i32::from(byte as i8) >> 4).to_ne_bytes();
        }
    }
}

/// A scale whose inverse is finite, as is `top` times it.
#[inline(always)]
fn scale_for(largest: f32, top: i8) -> f32 {
    let top = f32::from(top);
    (largest / top).clamp(f32::MIN_POSITIVE, (f32::MAX / top).next_down())
}

#[inline(always)]
fn round(value: f32) -> i8 {
    (value + ROUNDER).to_bits() as i8
}

#[inline(always)]
pub(super) fn vectorised(work: impl FnOnce()) {
    float_mode::standard(
        #[inline(always)]
        || with_widest_vectors(work),
    );
}
