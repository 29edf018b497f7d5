//! Forms in which `f32` values take fewer bytes.
//!
//! Arithmetic is done on decoded values. A narrow float is thus an encoding: a reduction decodes
//! its elements, sums them as `f32`, and encodes the result.

use std::fmt::Debug;

use rankwise_devices::DType;

use crate::Compression;
use crate::reduce::{self, Blocks};

/// The bytes of a decoded value, which is an `f32`.
pub(crate) const VALUE_BYTES: usize = size_of::<f32>();

/// What an [`Encode`](super::step::Step::Encode) or a `Decode` step applies to its span.
///
/// The same bytes give the same result on every rank. A span is decoded whole, as it was encoded,
/// so it may hold more than values, such as the scales of its blocks. No alignment is promised.
pub(crate) trait Codec: Debug + Sync {
    /// The bytes that a span of this many values takes once it is encoded.
    fn encoded_len(&self, values: usize) -> usize;

    fn encode(&self, values: &[u8], encoded: &mut [u8]);

    fn decode(&self, encoded: &[u8], values: &mut [u8]);
}

/// The codec of a float that is narrower than `f32`.
pub(crate) fn of_float(dtype: DType) -> &'static dyn Codec {
    &DType::ALL[usize::from(dtype.code())]
}

impl Codec for DType {
    fn encoded_len(&self, values: usize) -> usize {
        values * self.size()
    }

    fn encode(&self, values: &[u8], encoded: &mut [u8]) {
        reduce::narrow(*self, values, encoded);
    }

    fn decode(&self, encoded: &[u8], values: &mut [u8]) {
        reduce::widen(*self, encoded, values);
    }
}

/// The codec of a compressed sum.
pub(crate) fn of_compression(compression: Compression) -> &'static dyn Codec {
    match compression {
        Compression::Bf16 => &DType::BF16,
        Compression::Int8 => &Blocks::<8>,
        Compression::Int4 => &Blocks::<4>,
    }
}

impl<const BITS: usize> Codec for Blocks<BITS> {
    fn encoded_len(&self, values: usize) -> usize {
        Self::encoded_len(values)
    }

    fn encode(&self, values: &[u8], encoded: &mut [u8]) {
        Self::encode(values, encoded);
    }

    fn decode(&self, encoded: &[u8], values: &mut [u8]) {
        Self::decode(encoded, values);
    }
}
