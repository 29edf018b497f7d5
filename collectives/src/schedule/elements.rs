//! The elements of an operation, as far as a schedule cares.

use super::codec::{Codec, VALUE_BYTES};

/// What a schedule needs to know of an operation's elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Elements {
    /// 1, 2, 4, 8 or 16 bytes.
    pub(crate) size: usize,
    /// That of narrow floats, which are decoded so that they accumulate in `f32`. It has no blocks.
    pub(crate) codec: Option<&'static dyn Codec>,
}

impl Elements {
    /// Those of an operation that reduces nothing.
    pub(crate) const BYTES: Self = Self { size: 1, codec: None };

    /// How many times longer a partial sum is than an element.
    #[inline]
    pub(crate) fn growth(self) -> usize {
        // An element may be several values, as a complex number is.
        self.codec.map_or(1, |codec| VALUE_BYTES / codec.encoded_len(1))
    }
}
