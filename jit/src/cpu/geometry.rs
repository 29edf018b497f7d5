//! Chooses how one call's iteration shape is walked.
//!
//! Dimensions are sorted by stride and merged where every tensor allows. One becomes the *axis*:
//! the one that is reduced, or else the innermost. A second counts *lines*, which are taken a
//! *group* at a time. The rest are *outer*. A tile is a *piece* of the axis in each line of a
//! group. Its rows are the lines, unless lines lie side by side in memory: then it runs *across*.

use super::tile::Tile;
use crate::lower::BLOCK;
use crate::strides::{Dimension, SPARE, Strided, Strides};

/// A routine is given rows whose length is a multiple of this.
pub(super) const GRANULE: usize = 32;

/// The elements of a tile that passes through scratch space, which should stay in the first cache.
pub(super) const TILE: usize = 2 * BLOCK;
/// Rows from this length on are handled one by one, even if they end in part of a granule.
pub(super) const LONG_ROW: usize = 512;
/// The elements of a tile that needs no scratch space.
const LARGE_TILE: usize = 8 * TILE;
/// A row of a transposed tile.
const SQUARE: usize = 64;
/// Shorter axes are not worth a vector fold of each line.
const SHORT_AXIS: usize = 16;
/// What a group should stay within if it is swept more than once: the second cache.
const GROUP_ELEMENTS: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Geometry {
    pub strides: Strides,
    outer: Vec<Dimension>,
    axis_index: usize,
    line_index: usize,
    pub(super) axis: usize,
    pub(super) lines: usize,
    /// The lines of a whole group.
    pub(super) group: usize,
    /// The length of a whole piece.
    pub(super) piece: usize,
    pub(super) is_across: bool,
    /// Whether every tile can be used where it lies.
    pub(super) is_direct: bool,
}

/// Some lines that are swept together.
#[derive(Clone, Copy)]
pub(super) struct Group {
    outer: usize,
    first_line: usize,
    pub lines: usize,
}

impl Geometry {
    /// No dimension of `shape` but the reduced one is empty.
    pub fn arrange(&mut self, shape: &[usize], reduced: Option<usize>, sweeps: usize) {
        let axis = reduced.map(|index| Dimension::whole(index, shape[index]));
        self.strides.merge(shape, reduced, &mut self.outer);
        let (axis, lines) = match axis {
            Some(axis) => (axis, self.arrange_reduction(axis, sweeps)),
            None => self.arrange_elementwise(),
        };
        (self.axis_index, self.axis) = (axis.index, axis.length);
        (self.line_index, self.lines) = (lines.index, lines.length);
    }

    fn arrange_elementwise(&mut self) -> (Dimension, Dimension) {
        let axis = self.outer.pop().unwrap_or(SPARE);
        let jumping =
            self.strides.tensors.iter().find(|tensor| tensor.strides[axis.index] > tensor.size);
        let transposed = jumping.and_then(|tensor| {
            self.outer.iter().position(|other| tensor.strides[other.index] == tensor.size)
        });
        let jumps = jumping.is_some();
        let lines = match transposed {
            Some(position) => self.outer.remove(position),
            None => self.take_lines(axis),
        };
        let has_whole_rows = axis.length.is_multiple_of(GRANULE) || axis.length >= LONG_ROW;
        self.is_direct = !jumps && axis.length > 1 && (has_whole_rows || lines.length == 1);
        let tile = if self.is_direct { LARGE_TILE } else { TILE };
        let rows =
            if transposed.is_some() { lines.length.min(SQUARE).next_power_of_two() } else { 1 };
        self.piece = axis.length.min(tile / rows);
        self.group = lines.length.min(tile / self.piece);
        self.is_across = false;
        (axis, lines)
    }

    fn arrange_reduction(&mut self, axis: Dimension, sweeps: usize) -> Dimension {
        let lines = self.take_lines(axis);
        let length = axis.length.max(1);
        let side_by_side = self.strides.distance(lines).0 < self.strides.distance(axis).0;
        self.is_across = lines.length > 1 && (side_by_side || length < SHORT_AXIS);
        self.is_direct = false;
        if self.is_across {
            let widest = if sweeps > 1 { GROUP_ELEMENTS / length } else { LONG_ROW };
            self.group = lines.length.min(widest.clamp(2 * GRANULE, LONG_ROW).next_power_of_two());
            self.piece = length.min(BLOCK).min(1 << (TILE / self.group).ilog2());
        } else {
            self.piece = length.min(BLOCK);
            self.group = if length > BLOCK { 1 } else { lines.length.min(TILE / self.piece) };
        }
        lines
    }

    /// The innermost of the outer dimensions, or the longest if tiles would otherwise be tiny.
    fn take_lines(&mut self, axis: Dimension) -> Dimension {
        let Some(innermost) = self.outer.last() else { return SPARE };
        let mut choice = self.outer.len() - 1;
        if innermost.length.saturating_mul(axis.length) < 4 * GRANULE {
            choice = (0..=choice).max_by_key(|&at| self.outer[at].length).unwrap_or(choice);
        }
        self.outer.remove(choice)
    }

    pub(super) fn groups(&self) -> usize {
        self.lines.div_ceil(self.group) * self.outer.iter().map(|it| it.length).product::<usize>()
    }

    pub(super) fn elements(&self) -> usize {
        self.outer.iter().fold(self.lines * self.axis, |product, it| product * it.length)
    }

    pub(super) fn group(&self, index: usize) -> Group {
        let groups = self.lines.div_ceil(self.group);
        let first_line = index % groups * self.group;
        Group { outer: index / groups, first_line, lines: self.group.min(self.lines - first_line) }
    }

    /// The rows and columns of a tile.
    pub(super) fn orient(&self, lines: usize, along_axis: usize) -> (usize, usize) {
        if self.is_across { (along_axis, lines) } else { (lines, along_axis) }
    }

    /// A tensor's first element in a group, with its strides by line and along the axis.
    #[inline(always)]
    pub(super) fn locate(&self, tensor: usize, group: Group) -> Tile {
        let Strided { first, strides, .. } = &self.strides.tensors[tensor];
        let (mut offset, mut rest) = (group.first_line * strides[self.line_index], group.outer);
        for dimension in self.outer.iter().rev() {
            offset += rest % dimension.length * strides[dimension.index];
            rest /= dimension.length;
        }
        Tile::new(first.wrapping_add(offset), strides[self.line_index], strides[self.axis_index])
    }
}
