//! Dividing a range of bytes or elements: into so many shares, or into pieces of some length.

use std::ops::Range;

/// A cache line, which is also a whole number of any element.
pub(crate) const LINE: usize = 64;

/// A range cut into shares of whole units, such as elements or cache lines.
///
/// Shares differ by at most one unit, the longer ones first. The range may end within a unit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    start: usize,
    end: usize,
    short_len: usize,
    long_shares: usize,
    unit: usize,
}

impl Cut {
    #[inline]
    pub(crate) fn new(range: Range<usize>, shares: usize, unit: usize) -> Self {
        // Most operations are short and have one segment; they should not pay for a division.
        let (short_len, long_shares) = if shares == 1 {
            (range.len(), 0)
        } else {
            let units = range.len().div_ceil(unit);
            (units / shares * unit, units % shares)
        };
        Self { start: range.start, end: range.end, short_len, long_shares, unit }
    }

    /// A share beyond the last is empty.
    #[inline]
    pub(crate) fn share(&self, index: usize) -> Range<usize> {
        self.shares(index..index + 1)
    }

    #[inline]
    pub(crate) fn shares(&self, indices: Range<usize>) -> Range<usize> {
        let offset = |index: usize| {
            let before = index * self.short_len + index.min(self.long_shares) * self.unit;
            (self.start + before).min(self.end)
        };
        offset(indices.start)..offset(indices.end)
    }
}

/// Consecutive pieces of `len`, of which the last may be shorter; none if `range` is empty.
#[inline]
pub(crate) fn pieces(mut range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let piece = range.start..range.start + range.len().min(len);
        range.start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// The pieces of parts up to `longest`, for ranks in lockstep. Even nothing has one, to be agreed on.
#[inline]
pub(crate) fn rounds(longest: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
    pieces(0..longest.max(1), len)
}

/// What `piece` covers of `part`, if it counts from the part's start.
#[inline]
pub(crate) fn within(part: Range<usize>, piece: &Range<usize>) -> Range<usize> {
    part.end.min(part.start + piece.start)..part.end.min(part.start + piece.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_and_pieces_cover_a_range_that_ends_within_a_unit() {
        let cut = Cut::new(10..35, 3, 6);
        assert_eq!([0, 1, 2, 3].map(|index| cut.share(index)), [10..22, 22..34, 34..35, 35..35]);
        assert_eq!(Vec::from_iter(pieces(10..35, 10)), [10..20, 20..30, 30..35]);
        assert_eq!(pieces(10..10, 10).count(), 0);
    }
}
