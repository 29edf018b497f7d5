//! Owned host memory with a run-time dtype.

use std::ops::Range;
use std::{fmt, slice};

use crate::{Buffer, BufferMut, DType, Dynamic, Element, Error, View, ViewMut};

const ALIGNMENT: usize = 64;

/// Owned elements that start on a 64-byte boundary.
pub struct HostBuffer {
    /// Padded rather than aligned by the allocator, which would then touch every page to zero it.
    storage: Box<[u8]>,
    used: Range<usize>,
    dtype: DType,
}

impl HostBuffer {
    /// Allocates `len` elements, all zero.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] if the size overflows or the allocator refuses it.
    pub fn zeroed(dtype: DType, len: usize) -> Result<Self, Error> {
        let allocate = || {
            let bytes = len.checked_mul(dtype.size())?;
            let padded = bytes.checked_add(ALIGNMENT - 1)?;
            let storage: Box<[u8]> = bytemuck::try_zeroed_slice_box(padded).ok()?;
            let start = storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
            Some(Self { storage, used: start..start + bytes, dtype })
        };
        allocate().ok_or(Error::OutOfMemory { dtype, len })
    }

    /// Allocates a copy of `elements`.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] if the allocator refuses.
    pub fn from_slice<T: Element>(elements: &[T]) -> Result<Self, Error> {
        let mut buffer = Self::zeroed(T::DTYPE, elements.len())?;
        buffer.as_mut_slice()?.copy_from_slice(elements);
        Ok(buffer)
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.dtype.count(self.used.end - self.used.start)
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.used.is_empty()
    }

    /// The elements as their Rust type.
    ///
    /// # Errors
    /// [`Error::WrongDType`] if they are not `T`s.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T], Error> {
        self.require(T::DTYPE)?;
        let bytes = &self.storage[self.used.clone()];
        // SAFETY: the bytes are aligned and hold `len` valid `T`s: zero is valid for every
        // element, and writes come through a typed slice or a `ViewMut`.
        Ok(unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), self.len()) })
    }

    /// The elements as their Rust type, for writing.
    ///
    /// # Errors
    /// [`Error::WrongDType`] if they are not `T`s.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T], Error> {
        self.require(T::DTYPE)?;
        let len = self.len();
        let bytes = &mut self.storage[self.used.clone()];
        // SAFETY: as in `as_slice`, and elements have no padding to leave uninitialised.
        Ok(unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), len) })
    }

    #[inline]
    fn require(&self, requested: DType) -> Result<(), Error> {
        if requested == self.dtype {
            Ok(())
        } else {
            Err(Error::WrongDType { actual: self.dtype, requested })
        }
    }
}

impl Buffer for HostBuffer {
    type Element = Dynamic;

    #[inline]
    fn view(&self) -> View<'_> {
        View::new(&self.storage[self.used.clone()], self.dtype)
    }
}

impl BufferMut for HostBuffer {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(&mut self.storage[self.used.clone()], self.dtype)
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer([{}; {}])", self.dtype, self.len())
    }
}
