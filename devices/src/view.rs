//! Borrowed elements whose type is known only at run time.

use std::{fmt, slice};

use crate::{DType, Element};

/// A shared borrow of elements, as bytes and a dtype.
#[derive(Clone, Copy)]
pub struct View<'a> {
    bytes: &'a [u8],
    dtype: DType,
}

impl<'a> View<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8], dtype: DType) -> Self {
        Self { bytes, dtype }
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.dtype.count(self.bytes.len())
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The elements, in the machine's byte order.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }
}

impl<'a, T: Element> From<&'a [T]> for View<'a> {
    #[inline]
    fn from(elements: &'a [T]) -> Self {
        // SAFETY: the same memory under the same borrow, and elements have no padding.
        let bytes =
            unsafe { slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) };
        Self::new(bytes, T::DTYPE)
    }
}

/// An exclusive borrow of elements, as bytes and a dtype.
pub struct ViewMut<'a> {
    bytes: &'a mut [u8],
    dtype: DType,
}

impl<'a> ViewMut<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a mut [u8], dtype: DType) -> Self {
        Self { bytes, dtype }
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut::new(self.bytes, self.dtype)
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.dtype.count(self.bytes.len())
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The elements, in the machine's byte order.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.bytes
    }

    /// Lets `f` write any bytes over the elements.
    ///
    /// When `f` returns or unwinds, every byte over 1 in a view of `bool` becomes 1, so that the
    /// owner never sees an invalid `bool`.
    #[inline]
    pub fn write<R>(&mut self, f: impl FnOnce(&mut [u8]) -> R) -> R {
        let guard = RepairOnDrop(slice::from_mut(self));
        f(guard.0[0].bytes)
    }

    /// [`write`](Self::write) for several views at once. It allocates the list of slices.
    pub fn write_all<R>(views: &mut [ViewMut<'_>], f: impl FnOnce(&mut [&mut [u8]]) -> R) -> R {
        let guard = RepairOnDrop(views);
        let mut slices: Vec<&mut [u8]> = guard.0.iter_mut().map(|view| &mut *view.bytes).collect();
        f(&mut slices)
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ViewMut<'a> {
    #[inline]
    fn from(elements: &'a mut [T]) -> Self {
        let len = size_of_val(elements);
        // SAFETY: the same memory under the same borrow, and elements have no padding. Any bytes
        // are a valid element except for `bool`, which every write repairs before it returns.
        let bytes = unsafe { slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), len) };
        Self::new(bytes, T::DTYPE)
    }
}

struct RepairOnDrop<'list, 'a>(&'list mut [ViewMut<'a>]);

impl Drop for RepairOnDrop<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        for view in self.0.iter_mut().filter(|view| view.dtype == DType::Bool) {
            repair_bools(view.bytes);
        }
    }
}

pub(crate) fn repair_bools(bytes: &mut [u8]) {
    // Look first: valid bools are the rule, and their pages should stay clean.
    if bytes.iter().fold(0, |seen, byte| seen | byte) > 1 {
        bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View([{}; {}])", self.dtype, self.len())
    }
}

impl fmt::Debug for ViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ViewMut([{}; {}])", self.dtype, self.len())
    }
}
