//! Where a tensor's elements lie in memory.

use std::fmt;
use std::ops::Range;

use crate::{ElementType, Error, Result};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 12;

/// No count, stride or position exceeds this, so each also fits a signed integer.
const LIMIT: usize = isize::MAX as usize;

/// A shape, strides and an offset, all counted in elements: the element at an index lies at
/// `offset + sum(index[axis] * strides[axis])`. Every position and count fits an `isize`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    offset: usize,
    len: usize,
    /// One past the last position, or the offset if there are no elements.
    end: usize,
    rank: u8,
    contiguous: bool,
}

impl Layout {
    /// Row-major order from position 0, without gaps. An empty `shape` is a scalar.
    ///
    /// # Errors
    /// If there are more than [`MAX_RANK`] axes, or the size overflows.
    #[inline]
    pub fn contiguous(shape: &[usize]) -> Result<Layout> {
        let mut layout = Self::blank(shape.len())?;
        let mut stride = 1usize;
        for (axis, &size) in shape.iter().enumerate().rev() {
            (layout.shape[axis], layout.strides[axis]) = (size, stride);
            stride = stride.saturating_mul(size.max(1));
        }
        if stride > LIMIT {
            return Err(Error::layout(format_args!("the shape {shape:?} is too large")));
        }
        layout.len = if shape.contains(&0) { 0 } else { stride };
        layout.end = layout.len;
        Ok(layout)
    }

    /// Any strides. A stride of 0 repeats elements.
    ///
    /// # Errors
    /// As [`contiguous`](Self::contiguous), or if there is not one stride an axis, or a position
    /// overflows.
    pub fn new(shape: &[usize], strides: &[usize], offset: usize) -> Result<Layout> {
        let mut layout = Self::contiguous(shape)?;
        if strides.len() != shape.len() {
            let reason = format_args!("the strides {strides:?} do not fit the shape {shape:?}");
            return Err(Error::layout(reason));
        }
        let mut last = offset;
        for (axis, (&size, &stride)) in shape.iter().zip(strides).enumerate() {
            layout.contiguous &= size == 1 || stride == layout.strides[axis];
            layout.strides[axis] = stride;
            last = last.saturating_add(size.saturating_sub(1).saturating_mul(stride));
        }
        if last >= LIMIT || strides.iter().any(|&stride| stride > LIMIT) {
            return Err(Error::layout(format_args!(
                "the shape {shape:?} with strides {strides:?} and offset {offset} is too large"
            )));
        }
        layout.offset = offset;
        layout.end = if layout.len == 0 { offset } else { last + 1 };
        layout.contiguous |= layout.len == 0;
        Ok(layout)
    }

    #[inline]
    fn blank(rank: usize) -> Result<Layout> {
        if rank > MAX_RANK {
            return Err(Error::TooManyAxes { rank });
        }
        let (shape, strides) = ([0; MAX_RANK], [0; MAX_RANK]);
        Ok(Self { shape, strides, offset: 0, len: 0, end: 0, rank: rank as u8, contiguous: true })
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank.into()
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank()]
    }

    /// The distance between neighbours along each axis.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank()]
    }

    /// The position of the first element.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether an axis has size 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The positions from the first element to the last, gaps included.
    #[inline]
    pub fn span(&self) -> Range<usize> {
        self.offset..self.end
    }

    /// Whether the elements follow each other in row-major order, from any offset.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.contiguous
    }

    /// Whether it is contiguous and, with elements of this type, starts at the start of a byte.
    #[inline]
    pub fn is_packed(&self, element_type: ElementType) -> bool {
        self.contiguous && (element_type.bits() > 4 || self.offset.is_multiple_of(2))
    }

    /// Whether each axis steps over all those with smaller strides, which proves that no element
    /// is named twice. Reshaping, permuting and slicing keep this; broadcasting does not.
    #[inline]
    pub fn is_writable(&self) -> bool {
        let axes = || (0..self.rank()).filter(|&axis| self.shape[axis] > 1);
        self.contiguous
            || axes().all(|axis| {
                let stride = self.strides[axis];
                let inner = axes().filter(|&other| other != axis && self.strides[other] <= stride);
                stride > inner.map(|other| (self.shape[other] - 1) * self.strides[other]).sum()
            })
    }

    /// The same shape and strides from another offset.
    ///
    /// # Errors
    /// If a position overflows.
    pub fn with_offset(&self, offset: usize) -> Result<Layout> {
        Self::new(self.shape(), self.strides(), offset)
    }

    /// The same elements in the same row-major order, under another shape.
    ///
    /// # Errors
    /// If the counts differ, or no strides can express it, so that it needs a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Layout> {
        let mut new = Self::contiguous(shape)?;
        let refuse =
            |why| Error::layout(format_args!("cannot reshape {self:?} to {shape:?}: {why}"));
        if new.len != self.len {
            return Err(refuse("the numbers of elements differ"));
        }
        if !self.contiguous {
            // From the innermost axis outwards, cut each new axis from a run of evenly spaced
            // elements, which grows by an old axis whenever that continues it.
            let mut old = (0..self.rank()).rev().filter(|&axis| self.shape[axis] > 1);
            let (mut run, mut stride) = (1usize, 1usize);
            for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size > 1) {
                while !run.is_multiple_of(size) {
                    let continues = |&next: &usize| run == 1 || self.strides[next] == run * stride;
                    let next =
                        old.next().filter(continues).ok_or_else(|| refuse("it needs a copy"))?;
                    stride = if run == 1 { self.strides[next] } else { stride };
                    run *= self.shape[next];
                }
                new.strides[axis] = stride;
                (run, stride) = (run / size, stride * size);
            }
        }
        Self::new(shape, new.strides(), self.offset)
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this layout.
    ///
    /// # Errors
    /// Unless `axes` names every axis once.
    pub fn permute(&self, axes: &[usize]) -> Result<Layout> {
        if axes.len() != self.rank() || !(0..self.rank()).all(|axis| axes.contains(&axis)) {
            let reason = format_args!("{axes:?} is not an order of the axes of {:?}", self.shape());
            return Err(Error::layout(reason));
        }
        let mut new = *self;
        for (to, &from) in axes.iter().enumerate() {
            (new.shape[to], new.strides[to]) = (self.shape[from], self.strides[from]);
        }
        Self::new(new.shape(), new.strides(), self.offset)
    }

    /// Keeps every `step`th index of `range` along `axis`.
    ///
    /// # Errors
    /// If the axis or the range is out of bounds, or `step` is 0.
    pub fn slice(&self, axis: usize, range: Range<usize>, step: usize) -> Result<Layout> {
        let fits = self.shape().get(axis).is_some_and(|&size| range.end <= size);
        if !fits || range.start > range.end || step == 0 {
            return Err(Error::layout(format_args!(
                "cannot take {range:?} in steps of {step} from axis {axis} of {:?}",
                self.shape()
            )));
        }
        let mut new = *self;
        new.shape[axis] = range.len().div_ceil(step);
        if new.shape[axis] > 0 {
            new.offset += range.start * self.strides[axis];
        }
        if new.shape[axis] > 1 {
            new.strides[axis] *= step;
        }
        Self::new(new.shape(), new.strides(), new.offset)
    }

    /// Repeats axes of size 1, and adds axes in front, to reach `shape`.
    ///
    /// # Errors
    /// If NumPy's rule does not allow it.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Layout> {
        let refuse =
            || Error::layout(format_args!("cannot broadcast {:?} to {shape:?}", self.shape()));
        let mut new = Self::blank(shape.len())?;
        let added = shape.len().checked_sub(self.rank()).ok_or_else(refuse)?;
        for (axis, &size) in self.shape().iter().enumerate() {
            if size == shape[added + axis] {
                new.strides[added + axis] = self.strides[axis];
            } else if size != 1 {
                return Err(refuse());
            }
        }
        Self::new(shape, new.strides(), self.offset)
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.shape())?;
        if !self.contiguous {
            write!(f, " with strides {:?}", self.strides())?;
        }
        if self.offset != 0 {
            write!(f, " at offset {}", self.offset)?;
        }
        Ok(())
    }
}

/// The shape to which `a` and `b` both broadcast, by NumPy's rule.
///
/// # Errors
/// If, counted from the last axis, two sizes differ and neither is 1.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return Err(Error::layout(format_args!("cannot broadcast {a:?} with {b:?}")));
        }
    }
    Ok(shape)
}
