//! Where one side of a collective lies in its tensors, for carriers that pack it.
//!
//! Packed, a side is one part after another, and a part is that part of each tensor, end to end.

use std::ops::Range;

use crate::collective::Parts;

/// Bytes of one of a call's tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Slice {
    pub(crate) tensor: usize,
    pub(crate) bytes: Range<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Layout<'a> {
    /// Those of a single tensor.
    parts: Parts<'a>,
    /// The bytes in a part of each tensor of a list.
    list: Option<&'a [usize]>,
    tensors: Range<usize>,
    /// Whose parts it has. A side that this rank lacks has nobody's.
    pub(crate) ranks: Range<usize>,
    /// Whether a tensor holds all ranks' parts, as opposed to one.
    is_divided: bool,
}

impl<'a> Layout<'a> {
    pub(super) fn new(
        parts: Parts<'a>,
        list: Option<&'a [usize]>,
        ranks: Range<usize>,
        is_divided: bool,
    ) -> Self {
        Self { parts, list, tensors: 0..list.map_or(1, <[usize]>::len), ranks, is_divided }
    }

    /// Some tensors of a list.
    pub(crate) fn only(&self, tensors: Range<usize>) -> Self {
        Self { tensors, ..self.clone() }
    }

    /// The part of `rank` in each tensor.
    pub(crate) fn part(&self, rank: usize) -> impl Iterator<Item = Slice> {
        self.tensors.clone().map(move |tensor| {
            let bytes = self.list.map_or(self.parts, |it| Parts::Even(it[tensor])).range(rank);
            Slice { tensor, bytes: if self.is_divided { bytes } else { 0..bytes.len() } }
        })
    }

    /// What `piece` covers of each part, and where that lies once packed.
    pub(crate) fn packed(
        &self,
        piece: Range<usize>,
    ) -> impl Iterator<Item = (Slice, Range<usize>)> {
        let Range { start: first, end: last } = piece;
        let covered = self.ranks.clone().flat_map(move |rank| {
            let mut end = 0;
            self.part(rank).filter_map(move |Slice { tensor, bytes }| {
                let start = end;
                end += bytes.len();
                let (from, to) = (start.max(first), end.min(last));
                let bytes = bytes.start + from - start..(bytes.start + to).saturating_sub(start);
                (from < to).then_some(Slice { tensor, bytes })
            })
        });
        covered.scan(0, |end, slice| {
            let start = std::mem::replace(end, *end + slice.bytes.len());
            Some((slice, start..*end))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_takes_one_range_of_every_part() {
        let layout = Layout::new(Parts::Even(8), Some(&[3, 0, 5]), 0..2, true);
        let piece = |range| {
            let place = |(slice, packed): (Slice, _)| (slice.tensor, slice.bytes, packed);
            Vec::from_iter(layout.packed(range).map(place))
        };
        let expected = [(0, 2..3, 0..1), (2, 0..3, 1..4), (0, 5..6, 4..5), (2, 5..8, 5..8)];
        assert_eq!(piece(2..6), expected);
        assert_eq!(piece(6..10), [(2, 3..5, 0..2), (2, 8..10, 2..4)]);
        assert_eq!(piece(10..14), []);
    }
}
