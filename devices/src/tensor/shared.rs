//! A tensor borrowed for reading.

use std::ptr::NonNull;
use std::{fmt, slice};

use super::region::{Region, layout_of_slice};
use crate::{DType, DeviceId, Element, ElementType, Error, Layout, Result};
use crate::{Stream, View};

/// A shared borrow of a [`Tensor`](crate::Tensor) or of a host slice. Its elements are in bounds and aligned,
/// and every `bool` is 0 or 1.
#[derive(Clone, Copy)]
pub struct TensorRef<'a> {
    pub(super) region: Region,
    layout: Layout,
    pub(super) stream: Option<&'a Stream>,
}

impl<'a> TensorRef<'a> {
    /// # Safety
    /// `layout` lies in `region`, which no one writes during `'a`. Any `stream` is its home.
    #[inline]
    pub(super) unsafe fn new(region: Region, layout: Layout, stream: Option<&'a Stream>) -> Self {
        Self { region, layout, stream }
    }

    /// Borrows a slice in row-major order.
    ///
    /// # Errors
    /// Unless it has exactly the elements of `shape`.
    #[inline]
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        let layout = layout_of_slice(elements.len(), shape)?;
        // SAFETY: the layout covers the slice, which is borrowed.
        Ok(unsafe { Self::new(Region::host(NonNull::from(elements), T::DTYPE), layout, None) })
    }

    /// Borrows bytes in the machine's order as elements.
    ///
    /// # Errors
    /// As [`view_as`](Self::view_as).
    #[inline]
    pub fn from_bytes(
        bytes: &'a [u8],
        element_type: impl Into<ElementType>,
        layout: Layout,
    ) -> Result<Self> {
        Self::from_slice(bytes, &[bytes.len()])?.view_as(element_type, layout)
    }

    /// Borrows memory that someone else manages, in constant time. The layout counts from `start`.
    /// Copies and kernels take a GPU's memory only from [`from_raw_parts_on`](Self::from_raw_parts_on).
    ///
    /// # Errors
    /// If the memory is too short or misaligned.
    ///
    /// # Safety
    /// During `'a`, `start` points to `bytes` bytes on `device` that nothing writes.
    /// In host memory they are initialised and, if the type is `bool`, all 0 or 1.
    #[inline]
    pub unsafe fn from_raw_parts(
        device: DeviceId,
        start: *const u8,
        bytes: usize,
        element_type: impl Into<ElementType>,
        layout: Layout,
    ) -> Result<Self> {
        let region =
            Region::foreign(device, start.cast_mut(), bytes, element_type.into(), &layout)?;
        // SAFETY: the layout was located, and the caller vouches for the rest.
        Ok(unsafe { Self::new(region, layout, None) })
    }

    /// As [`from_raw_parts`](Self::from_raw_parts), on the device of `stream`, which becomes the
    /// [home stream](Self::stream) if that is a GPU.
    ///
    /// # Errors
    /// If the memory is too short or misaligned.
    ///
    /// # Safety
    /// As for `from_raw_parts`, except that on a GPU `'a` counts in the order of `stream`: the memory
    /// may be written or freed only after the work that is queued there when the borrow ends.
    #[inline]
    pub unsafe fn from_raw_parts_on(
        stream: &'a Stream,
        start: *const u8,
        bytes: usize,
        element_type: impl Into<ElementType>,
        layout: Layout,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let plain =
            unsafe { Self::from_raw_parts(stream.device(), start, bytes, element_type, layout)? };
        Ok(Self { stream: stream.as_home(), ..plain })
    }

    /// The home stream of a GPU's memory: the elements are as its queued work leaves them. Host
    /// memory has none.
    #[inline]
    pub fn stream(&self) -> Option<&'a Stream> {
        self.stream
    }

    /// The device that holds the elements.
    #[inline]
    pub fn device(&self) -> DeviceId {
        self.region.device
    }

    /// Whether it is host memory that a GPU copies to and from by itself, as
    /// [`Device::host`](crate::Device::host) gives.
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.region.is_pinned
    }

    /// The type of the elements.
    #[inline]
    pub fn element_type(&self) -> ElementType {
        self.region.element_type
    }

    /// Where the elements lie in the borrowed memory.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The same memory under another layout, usually one derived from [`layout`](Self::layout).
    ///
    /// # Errors
    /// If it reaches outside the borrowed memory.
    #[inline]
    pub fn with_layout(self, layout: Layout) -> Result<Self> {
        self.region.locate(&layout)?;
        Ok(Self { layout, ..self })
    }

    /// The same memory as another type. The layout counts in elements of that type, from the
    /// start of the borrowed memory. Reading another type as `bool` inspects every byte spanned.
    ///
    /// # Errors
    /// If the memory is too short or misaligned, or holds a byte that is not a `bool`.
    #[inline]
    pub fn view_as(self, element_type: impl Into<ElementType>, layout: Layout) -> Result<Self> {
        let region = self.region.retyped(element_type.into(), &layout)?;
        if self.region.becomes_bool(region.element_type) {
            // SAFETY: it is host memory, borrowed for reading.
            unsafe { region.check_bools()? };
        }
        Ok(Self { region, layout, ..self })
    }

    /// The address of the first element, in the device's address space. A 4-bit element at an odd
    /// offset is the high half of that byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.region.base.as_ptr().wrapping_add(self.region.first_byte(&self.layout))
    }

    /// The elements as a slice. Those of an 8-bit quantised tensor are its integers.
    ///
    /// # Errors
    /// Unless they are contiguous `T`s in host memory.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        self.region.require_stored_as(T::DTYPE)?;
        let start = self.region.packed(&self.layout)?.cast::<T>();
        // SAFETY: that many aligned, valid `T`s, by the rules of a region, borrowed for `'a`.
        Ok(unsafe { slice::from_raw_parts(start.as_ptr(), self.layout.len()) })
    }

    /// The elements as bytes. After an odd number of 4-bit elements, half a byte is unspecified.
    ///
    /// # Errors
    /// Unless they are contiguous in host memory, from the start of a byte.
    #[inline]
    pub fn bytes(&self) -> Result<&'a [u8]> {
        // SAFETY: initialised bytes of the region, borrowed for `'a`.
        Ok(unsafe { self.region.packed(&self.layout)?.as_ref() })
    }

    /// The bytes from the first element to the last, gaps included.
    pub(super) fn spanned(&self) -> Result<&'a [u8]> {
        // SAFETY: as in `bytes`.
        Ok(unsafe { self.region.spanned(&self.layout)?.as_ref() })
    }

    /// The elements as a [`Buffer`](crate::Buffer), such as collectives take.
    ///
    /// # Errors
    /// Unless they are contiguous in host memory. Quantised elements are refused, because their
    /// sum would be wrong; to move them, take [`bytes`](Self::bytes).
    #[inline]
    pub fn view(&self) -> Result<View<'a>> {
        Ok(View::new(self.bytes()?, self.region.plain_dtype()?))
    }

    /// The dtype, if [`view`](Self::view) would have one in host memory.
    pub(crate) fn packed_dtype(&self) -> Result<DType> {
        if !self.layout.is_contiguous() {
            return Err(Error::layout(format_args!("{:?} is not contiguous", self.layout)));
        }
        self.region.plain_dtype()
    }

    pub(super) fn require_dtype(&self, dtype: DType) -> Result<()> {
        match self.element_type() {
            actual if actual == dtype.into() => Ok(()),
            actual => Err(Error::WrongElementType { actual, requested: dtype.into() }),
        }
    }
}

impl fmt::Debug for TensorRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorRef({} {:?} on {})", self.element_type(), self.layout, self.device())
    }
}
