//! Dividing bytes evenly, on element boundaries.

use std::ops::Range;

/// A range cut into shares that differ by at most one element, the longer ones first.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    start: usize,
    short_len: usize,
    long_shares: usize,
    element_size: usize,
}

impl Cut {
    pub(super) fn new(range: Range<usize>, shares: usize, element_size: usize) -> Self {
        // Most operations are short and have one segment; they should not pay for a division.
        let (short_len, long_shares) = if shares == 1 {
            (range.len(), 0)
        } else {
            let elements = range.len() >> element_size.trailing_zeros();
            (elements / shares * element_size, elements % shares)
        };
        Self { start: range.start, short_len, long_shares, element_size }
    }

    pub(super) fn share(&self, index: usize) -> Range<usize> {
        self.shares(index..index + 1)
    }

    pub(super) fn shares(&self, indices: Range<usize>) -> Range<usize> {
        let offset = |index: usize| {
            self.start + index * self.short_len + index.min(self.long_shares) * self.element_size
        };
        offset(indices.start)..offset(indices.end)
    }
}
