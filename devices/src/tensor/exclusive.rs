//! A tensor borrowed for writing.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::{fmt, slice};

use super::region::{Region, layout_of_slice};
use crate::view::repair_bools;
use crate::{DeviceId, Element, ElementType, Error, Layout, Result, Stream, TensorRef, ViewMut};

/// An exclusive borrow of a [`Tensor`](crate::Tensor) or of a host slice. Its elements are in
/// bounds and aligned, every `bool` is 0 or 1, and its layout names no element twice.
pub struct TensorMut<'a> {
    pub(super) region: Region,
    layout: Layout,
    pub(super) stream: Option<&'a Stream>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> TensorMut<'a> {
    /// # Safety
    /// `layout` lies in `region`, which no one else uses during `'a`. Any `stream` is its home.
    #[inline]
    pub(super) unsafe fn new(
        region: Region,
        layout: Layout,
        stream: Option<&'a Stream>,
    ) -> Result<Self> {
        if !layout.is_writable() {
            let reason = format_args!("cannot write {layout:?}: it may name an element twice");
            return Err(Error::layout(reason));
        }
        Ok(Self { region, layout, stream, borrow: PhantomData })
    }

    /// # Safety
    /// No one else uses `region` during `'a`.
    #[inline]
    pub(super) unsafe fn retyped(
        region: Region,
        element_type: ElementType,
        layout: Layout,
        stream: Option<&'a Stream>,
    ) -> Result<Self> {
        if region.element_type.is_bool() && !element_type.is_bool() {
            return Err(Error::BoolWrittenAsBytes);
        }
        // SAFETY: `retyped` locates the layout, and `bool`s are seen to before anyone reads them.
        let mut new = unsafe { Self::new(region.retyped(element_type, &layout)?, layout, stream)? };
        if region.becomes_bool(element_type) {
            if layout.is_contiguous() {
                repair_bools(new.spanned()?);
            } else {
                // SAFETY: it is host memory, borrowed exclusively.
                unsafe { new.region.check_bools()? };
            }
        }
        Ok(new)
    }

    /// Borrows a slice in row-major order.
    ///
    /// # Errors
    /// Unless it has exactly the elements of `shape`.
    #[inline]
    pub fn from_slice<T: Element>(elements: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let layout = layout_of_slice(elements.len(), shape)?;
        // SAFETY: the layout covers the slice, which is borrowed exclusively.
        unsafe { Self::new(Region::host(NonNull::from(elements), T::DTYPE), layout, None) }
    }

    /// Borrows bytes in the machine's order as elements.
    ///
    /// # Errors
    /// As [`view_as`](Self::view_as).
    #[inline]
    pub fn from_bytes(
        bytes: &'a mut [u8],
        element_type: impl Into<ElementType>,
        layout: Layout,
    ) -> Result<Self> {
        let len = bytes.len();
        Self::from_slice(bytes, &[len])?.view_as(element_type, layout)
    }

    /// Borrows memory that someone else manages, in constant time. The layout counts from `start`.
    /// Copies and kernels take a GPU's memory only from [`from_raw_parts_on`](Self::from_raw_parts_on).
    ///
    /// # Errors
    /// If the memory is too short or misaligned, or the layout is not writable.
    ///
    /// # Safety
    /// During `'a`, `start` points to `bytes` bytes on `device` that nothing else reads or writes.
    /// In host memory they are initialised and, if the type is `bool`, all 0 or 1.
    #[inline]
    pub unsafe fn from_raw_parts(
        device: DeviceId,
        start: *mut u8,
        bytes: usize,
        element_type: impl Into<ElementType>,
        layout: Layout,
    ) -> Result<Self> {
        let region = Region::foreign(device, start, bytes, element_type.into(), &layout)?;
        // SAFETY: the layout was located, and the caller vouches for the rest.
        unsafe { Self::new(region, layout, None) }
    }

    /// As [`from_raw_parts`](Self::from_raw_parts), on the device of `stream`, which becomes the
    /// [home stream](Self::stream) if that is a GPU.
    ///
    /// # Errors
    /// If the memory is too short or misaligned, or the layout is not writable.
    ///
    /// # Safety
    /// As for `from_raw_parts`, except that on a GPU `'a` counts in the order of `stream`: the memory
    /// may be used or freed only after the work that is queued there when the borrow ends.
    #[inline]
    pub unsafe fn from_raw_parts_on(
        stream: &'a Stream,
        start: *mut u8,
        bytes: usize,
        element_type: impl Into<ElementType>,
        layout: Layout,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let plain =
            unsafe { Self::from_raw_parts(stream.device(), start, bytes, element_type, layout)? };
        Ok(Self { stream: stream.as_home(), ..plain })
    }

    /// The home stream of a GPU's memory; see [`TensorRef::stream`].
    #[inline]
    pub fn stream(&self) -> Option<&'a Stream> {
        self.stream
    }

    /// The device that holds the elements.
    #[inline]
    pub fn device(&self) -> DeviceId {
        self.region.device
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

    /// The same borrow for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut {
            region: self.region,
            layout: self.layout,
            stream: self.stream,
            borrow: PhantomData,
        }
    }

    /// Borrows the elements for reading.
    #[inline]
    pub fn as_ref(&self) -> TensorRef<'_> {
        // SAFETY: this borrow cannot write while it is lent.
        unsafe { TensorRef::new(self.region, self.layout, self.stream) }
    }

    /// Gives up writing, and keeps the lifetime.
    #[inline]
    pub fn into_ref(self) -> TensorRef<'a> {
        // SAFETY: the only borrow that could write ends here.
        unsafe { TensorRef::new(self.region, self.layout, self.stream) }
    }

    /// The same memory under another layout, usually one derived from [`layout`](Self::layout).
    ///
    /// # Errors
    /// If it reaches outside the borrowed memory, or is not [writable](Layout::is_writable).
    #[inline]
    pub fn with_layout(self, layout: Layout) -> Result<Self> {
        self.region.locate(&layout)?;
        // SAFETY: it was just located, and the borrow is passed on.
        unsafe { Self::new(self.region, layout, self.stream) }
    }

    /// The same memory as another type. The layout counts in elements of that type, from the
    /// start of the borrowed memory. Bytes over 1 that become contiguous `bool`s are set to 1.
    ///
    /// # Errors
    /// As [`with_layout`](Self::with_layout); if the memory is misaligned; if `bool`s would be
    /// written as another type; or if strided `bool`s would span a byte over 1.
    #[inline]
    pub fn view_as(self, element_type: impl Into<ElementType>, layout: Layout) -> Result<Self> {
        // SAFETY: the borrow is passed on.
        unsafe { Self::retyped(self.region, element_type.into(), layout, self.stream) }
    }

    /// Splits a contiguous tensor before `index` of its first axis, into two that can be written
    /// at the same time. Each borrows only its own elements, and counts from its first.
    ///
    /// # Errors
    /// If it is not contiguous, has no such index, or would be cut inside a byte.
    pub fn split_at(self, index: usize) -> Result<(Self, Self)> {
        let size = self.shape().first().copied().unwrap_or_default();
        let part = |range| {
            let layout = self.layout.slice(0, range, 1)?;
            if !self.layout.is_contiguous() || !layout.is_packed(self.element_type()) {
                let reason = format_args!("cannot split {self:?} into whole bytes at {index}");
                return Err(Error::layout(reason));
            }
            let bytes = self.region.locate(&layout)?;
            let first = self.region.first_byte(&layout);
            let base = self.region.base.map_addr(|address| address.saturating_add(first));
            let region = Region { base, start: 0, end: bytes.len(), ..self.region };
            // SAFETY: the two parts span different bytes of a borrow that ends here.
            unsafe { Self::new(region, layout.with_offset(0)?, self.stream) }
        };
        Ok((part(0..index)?, part(index..size)?))
    }

    /// The address of the first element; see [`TensorRef::as_ptr`].
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.region.base.as_ptr().wrapping_add(self.region.first_byte(&self.layout))
    }

    /// The address of the first element, for writing. Write only 0 or 1 to a `bool`.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.as_ptr().cast_mut()
    }

    /// The elements as a slice.
    ///
    /// # Errors
    /// As [`TensorRef::as_slice`].
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.as_ref().as_slice()
    }

    /// The elements as a slice, for writing.
    ///
    /// # Errors
    /// As [`TensorRef::as_slice`].
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.reborrow().into_slice()
    }

    /// As [`as_mut_slice`](Self::as_mut_slice), keeping the lifetime.
    ///
    /// # Errors
    /// As [`TensorRef::as_slice`].
    #[inline]
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        self.region.require_stored_as(T::DTYPE)?;
        let start = self.region.packed(&self.layout)?.cast::<T>();
        // SAFETY: that many aligned, valid `T`s, by the rules of a region; the borrow is passed on.
        Ok(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.layout.len()) })
    }

    /// The elements as bytes.
    ///
    /// # Errors
    /// As [`TensorRef::bytes`].
    #[inline]
    pub fn bytes(&self) -> Result<&[u8]> {
        self.as_ref().bytes()
    }

    /// The elements as bytes, for writing.
    ///
    /// # Errors
    /// As [`TensorRef::bytes`], and for `bool`s, which [`view_mut`](Self::view_mut) can write.
    #[inline]
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if self.element_type().is_bool() {
            return Err(Error::BoolWrittenAsBytes);
        }
        self.region.packed(&self.layout)?;
        self.spanned()
    }

    /// The elements as a [`Buffer`](crate::Buffer).
    ///
    /// # Errors
    /// As [`TensorRef::view`].
    #[inline]
    pub fn view(&self) -> Result<crate::View<'_>> {
        self.as_ref().view()
    }

    /// The elements as a [`BufferMut`](crate::BufferMut), such as collectives take.
    ///
    /// # Errors
    /// As [`TensorRef::view`].
    #[inline]
    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.reborrow().into_view()
    }

    #[inline]
    pub(crate) fn into_view(self) -> Result<ViewMut<'a>> {
        let dtype = self.region.plain_dtype()?;
        // SAFETY: initialised bytes of the region, borrowed exclusively for `'a`.
        Ok(ViewMut::new(unsafe { self.region.packed(&self.layout)?.as_mut() }, dtype))
    }

    /// The bytes from the first element to the last. Callers leave `bool`s valid.
    #[inline]
    pub(super) fn spanned(&mut self) -> Result<&mut [u8]> {
        // SAFETY: initialised bytes of the region, borrowed exclusively.
        Ok(unsafe { self.region.spanned(&self.layout)?.as_mut() })
    }
}

impl fmt::Debug for TensorMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMut({} {:?} on {})", self.element_type(), self.layout, self.device())
    }
}
