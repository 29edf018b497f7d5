//! Chooses how one call's iteration shape is walked.
//!
//! Dimensions are sorted by stride and merged where every tensor allows. One becomes the *axis*:
//! the one that is reduced, or else the innermost. A second counts *lines*, which are taken a
//! *group* at a time. The rest are *outer*. A tile is a *piece* of the axis in each line of a
//! group. Its rows are the lines, unless lines lie side by side in memory: then it runs *across*.

use std::ptr::null_mut;

use rankwise_devices::{Layout, MAX_RANK};

use super::GRANULE;
use super::fold::BLOCK;
use super::tile::Tile;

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

/// A tensor, broadcast to the iteration shape. Strides are in bytes.
#[derive(Clone, Copy)]
struct Strided {
    first: *mut u8,
    size: usize,
    /// By dimension of the iteration shape, and then a spare one of length 1.
    strides: [usize; MAX_RANK + 1],
}

#[derive(Clone, Copy)]
struct Dimension {
    index: usize,
    length: usize,
}

const SPARE: Dimension = Dimension { index: MAX_RANK, length: 1 };

#[derive(Default)]
pub(crate) struct Geometry {
    tensors: Vec<Strided>,
    rank: usize,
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
    /// Makes room for the tensors of a call whose iteration shape has `rank` dimensions.
    pub fn begin(&mut self, tensors: usize, rank: usize) {
        let strides = [0; MAX_RANK + 1];
        self.rank = rank;
        self.tensors.clear();
        self.tensors.resize(tensors, Strided { first: null_mut(), size: 0, strides });
    }

    /// `size` is that of an element, and the layout broadcasts to the iteration shape.
    pub fn set(&mut self, index: usize, first: *mut u8, size: usize, layout: &Layout) {
        let (tensor, rank) = (&mut self.tensors[index], self.rank);
        (tensor.first, tensor.size) = (first, size);
        let strides = &mut tensor.strides;
        let own = layout.shape().iter().zip(layout.strides());
        for (stride, (&length, &own)) in strides[rank - layout.rank()..].iter_mut().zip(own) {
            *stride = if length > 1 { own.wrapping_mul(size) } else { 0 };
        }
    }

    /// No dimension of `shape` but the reduced one is empty.
    pub fn arrange(&mut self, shape: &[usize], reduced: Option<usize>, sweeps: usize) {
        let axis = reduced.map(|index| Dimension { index, length: shape[index] });
        self.merge(shape, reduced);
        let (axis, lines) = match axis {
            Some(axis) => (axis, self.arrange_reduction(axis, sweeps)),
            None => self.arrange_elementwise(),
        };
        (self.axis_index, self.axis) = (axis.index, axis.length);
        (self.line_index, self.lines) = (lines.index, lines.length);
    }

    /// Leaves the dimensions other than the reduced one in `outer`, the innermost last.
    fn merge(&mut self, shape: &[usize], reduced: Option<usize>) {
        let mut outer = std::mem::take(&mut self.outer);
        outer.clear();
        let all = shape.iter().enumerate().map(|(index, &length)| Dimension { index, length });
        outer.extend(all.filter(|it| it.length > 1 && Some(it.index) != reduced));
        outer.sort_unstable_by_key(|&dimension| std::cmp::Reverse(self.distance(dimension)));
        outer.dedup_by(|inner, outer| {
            let adjoin = |tensor: &Strided| {
                tensor.strides[inner.index].checked_mul(inner.length)
                    == Some(tensor.strides[outer.index])
            };
            let merges = self.tensors.iter().all(adjoin);
            if merges {
                *outer = Dimension { index: inner.index, length: inner.length * outer.length };
            }
            merges
        });
        self.outer = outer;
    }

    /// Orders dimensions from the inside out: by how many tensors would jump, then by how far.
    fn distance(&self, dimension: Dimension) -> (usize, usize) {
        self.tensors.iter().fold((0, 0), |(jumps, bytes), tensor| {
            let stride = tensor.strides[dimension.index];
            (jumps + usize::from(stride > tensor.size), bytes.saturating_add(stride))
        })
    }

    fn arrange_elementwise(&mut self) -> (Dimension, Dimension) {
        let axis = self.outer.pop().unwrap_or(SPARE);
        let jumping = self.tensors.iter().find(|tensor| tensor.strides[axis.index] > tensor.size);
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
        let side_by_side = self.distance(lines).0 < self.distance(axis).0;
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
        let Strided { first, strides, .. } = &self.tensors[tensor];
        let (mut offset, mut rest) = (group.first_line * strides[self.line_index], group.outer);
        for dimension in self.outer.iter().rev() {
            offset += rest % dimension.length * strides[dimension.index];
            rest /= dimension.length;
        }
        Tile::new(first.wrapping_add(offset), strides[self.line_index], strides[self.axis_index])
    }
}
