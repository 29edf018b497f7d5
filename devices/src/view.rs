//! Borrowed elements whose type is known only at run time.

use std::{fmt, slice};

use crate::{DType, Element, Error, Result};

/// Stands in for elements that the host cannot borrow, so that they never pass for none at all.
#[derive(Clone, Copy)]
pub(crate) struct Unusable {
    pub(crate) len: usize,
    pub(crate) reason: &'static str,
}

impl Unusable {
    pub(crate) const ON_A_STREAM: &str = "it is on a GPU or a stream; pass the tensor itself, or \
        implement `on_stream` and `on_stream_mut` for its wrapper";

    #[cold]
    fn error(self) -> Error {
        Error::UnusableView { reason: self.reason }
    }

    #[cold]
    #[track_caller]
    fn refuse(self) -> ! {
        panic!("{}", self.error())
    }
}

/// A shared borrow of elements, as bytes and a dtype.
///
/// The view of a strided, quantised or GPU tensor is *unusable*: it has a dtype and a length but no
/// bytes. Operations refuse it with the error that [`check`](Self::check) gives.
#[derive(Clone, Copy)]
pub struct View<'a> {
    bytes: Result<&'a [u8], Unusable>,
    dtype: DType,
}

impl<'a> View<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8], dtype: DType) -> Self {
        Self { bytes: Ok(bytes), dtype }
    }

    pub(crate) fn unusable(why: Unusable, dtype: DType) -> Self {
        Self { bytes: Err(why), dtype }
    }

    /// Says whether the view has bytes.
    ///
    /// # Errors
    /// [`Error::UnusableView`].
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.bytes.map(drop).map_err(Unusable::error)
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.map_or_else(|unusable| unusable.len, |bytes| self.dtype.count(bytes.len()))
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements, in the machine's byte order.
    ///
    /// # Panics
    /// If [`check`](Self::check) fails.
    #[inline]
    #[track_caller]
    pub fn bytes(&self) -> &'a [u8] {
        match self.bytes {
            Ok(bytes) => bytes,
            Err(unusable) => unusable.refuse(),
        }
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
///
/// It is unusable where a [`View`] is, and for a tensor whose memory has other handles.
pub struct ViewMut<'a> {
    bytes: Result<&'a mut [u8], Unusable>,
    dtype: DType,
}

impl<'a> ViewMut<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a mut [u8], dtype: DType) -> Self {
        Self { bytes: Ok(bytes), dtype }
    }

    pub(crate) fn unusable(why: Unusable, dtype: DType) -> Self {
        Self { bytes: Err(why), dtype }
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { bytes: self.bytes.as_deref_mut().map_err(|it| *it), dtype: self.dtype }
    }

    #[inline]
    pub(crate) fn shared(&self) -> View<'_> {
        View { bytes: self.bytes.as_deref().map_err(|it| *it), dtype: self.dtype }
    }

    /// Says whether the view has bytes.
    ///
    /// # Errors
    /// [`Error::UnusableView`].
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.shared().check()
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shared().len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements, in the machine's byte order.
    ///
    /// # Panics
    /// If [`check`](Self::check) fails.
    #[inline]
    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        self.shared().bytes()
    }

    #[inline]
    #[track_caller]
    fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.bytes {
            Ok(bytes) => bytes,
            Err(unusable) => unusable.refuse(),
        }
    }

    /// Lets `f` write any bytes over the elements.
    ///
    /// When `f` returns or unwinds, every byte over 1 in a view of `bool` becomes 1, so that the
    /// owner never sees an invalid `bool`.
    ///
    /// # Panics
    /// If [`check`](Self::check) fails.
    #[inline]
    #[track_caller]
    pub fn write<R>(&mut self, f: impl FnOnce(&mut [u8]) -> R) -> R {
        let guard = RepairOnDrop(slice::from_mut(self));
        f(guard.0[0].bytes_mut())
    }

    /// [`write`](Self::write) for several views at once. It allocates the list of slices.
    pub fn write_all<R>(views: &mut [ViewMut<'_>], f: impl FnOnce(&mut [&mut [u8]]) -> R) -> R {
        let guard = RepairOnDrop(views);
        let mut slices: Vec<&mut [u8]> = guard.0.iter_mut().map(ViewMut::bytes_mut).collect();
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
        for view in self.0.iter_mut() {
            if let ViewMut { bytes: Ok(bytes), dtype: DType::Bool } = view {
                repair_bools(bytes);
            }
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
