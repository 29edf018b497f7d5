//! The checks that stand between a layout and the memory under it.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use crate::{DType, DeviceId, ElementType, Error, Layout, Result};

/// Typed memory that someone has borrowed.
///
/// - `base` is aligned for the type, and layouts count from it.
/// - The bytes `start..end` may be used. In host memory they are initialised.
/// - If the type is `bool`, each of those bytes in host memory is 0 or 1.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub(super) base: NonNull<u8>,
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) device: DeviceId,
    /// It is host memory that a GPU copies to and from by itself.
    pub(super) is_pinned: bool,
    pub(super) element_type: ElementType,
}

// SAFETY: a region is only an address. Its holder's borrow decides who may use it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    #[inline]
    pub(super) fn new(
        base: NonNull<u8>,
        end: usize,
        device: DeviceId,
        element_type: ElementType,
    ) -> Self {
        Self { base, start: 0, end, device, is_pinned: false, element_type }
    }

    #[inline]
    pub(super) fn host<T>(slice: NonNull<[T]>, dtype: DType) -> Self {
        let (base, end) = (slice.cast(), slice.len() * size_of::<T>());
        Self::new(base, end, DeviceId::Cpu, dtype.into())
    }

    /// Memory of a caller's, whose `bool`s the caller vouches for.
    #[inline]
    pub(super) fn foreign(
        device: DeviceId,
        start: *mut u8,
        bytes: usize,
        element_type: ElementType,
        layout: &Layout,
    ) -> Result<Self> {
        let (base, end) =
            NonNull::new(start).map_or((NonNull::dangling(), 0), |base| (base, bytes));
        Self::new(base, end, device, element_type).retyped(element_type, layout)
    }

    /// The bytes from the layout's first element to its last, if they may be used.
    #[inline]
    pub(super) fn locate(&self, layout: &Layout) -> Result<Range<usize>> {
        if layout.is_empty() {
            return Ok(self.start..self.start);
        }
        match self.element_type.bytes(layout.span().end) {
            Some(end) if end <= self.end && self.first_byte(layout) >= self.start => {
                Ok(self.first_byte(layout)..end)
            }
            _ => Err(Error::layout(format_args!(
                "{layout:?} of {} does not lie within bytes {}..{}",
                self.element_type, self.start, self.end
            ))),
        }
    }

    /// The place of the first element, for a layout that has been located.
    #[inline]
    pub(super) fn first_byte(&self, layout: &Layout) -> usize {
        match self.element_type.bits() {
            _ if layout.is_empty() => 0,
            4 => layout.offset() / 2,
            bits => layout.offset() * (bits / 8),
        }
    }

    /// The same memory as another type. The caller sees to it that `bool`s are valid, and so that
    /// this stays cheap, a region that becomes `bool` shrinks to what `layout` spans.
    #[inline]
    pub(super) fn retyped(&self, element_type: ElementType, layout: &Layout) -> Result<Self> {
        let mut new = Self { element_type, ..*self };
        let alignment = element_type.alignment();
        if new.start == new.end {
            // An empty slice's address is arbitrary, but typed slices of it must be aligned.
            (new.base, new.start, new.end) = (NonNull::<u64>::dangling().cast(), 0, 0);
        } else if new.base.addr().get() & (alignment - 1) != 0 {
            return Err(Error::Misaligned { address: new.base.addr().get(), alignment });
        }
        let bytes = new.locate(layout)?;
        if self.becomes_bool(element_type) {
            (new.start, new.end) = (bytes.start, bytes.end);
        }
        Ok(new)
    }

    #[inline]
    pub(super) fn becomes_bool(&self, element_type: ElementType) -> bool {
        element_type.is_bool() && !self.element_type.is_bool() && self.device == DeviceId::Cpu
    }

    /// The bytes that a located layout spans, if the host can address them.
    #[inline]
    pub(super) fn spanned(&self, layout: &Layout) -> Result<NonNull<[u8]>> {
        self.device.require_host()?;
        let bytes = self.locate(layout)?;
        let start = if bytes.is_empty() {
            self.base
        } else {
            // SAFETY: `locate` found these bytes within the region.
            unsafe { self.base.add(bytes.start) }
        };
        Ok(NonNull::slice_from_raw_parts(start, bytes.len()))
    }

    /// As [`spanned`](Self::spanned), if those bytes are the elements in order.
    #[inline]
    pub(super) fn packed(&self, layout: &Layout) -> Result<NonNull<[u8]>> {
        self.require_packed(layout)?;
        self.spanned(layout)
    }

    #[inline]
    pub(super) fn require_packed(&self, layout: &Layout) -> Result<()> {
        if !layout.is_contiguous() {
            return Err(Error::layout(format_args!("{layout:?} is not contiguous")));
        }
        if !layout.is_packed(self.element_type) && !layout.is_empty() {
            return Err(Error::layout(format_args!("{layout:?} starts in the middle of a byte")));
        }
        Ok(())
    }

    /// Refuses unless each element is stored as one `dtype`.
    #[inline]
    pub(super) fn require_stored_as(&self, dtype: DType) -> Result<()> {
        if self.element_type.stored_as() == Some(dtype) {
            return Ok(());
        }
        Err(Error::WrongElementType { actual: self.element_type, requested: dtype.into() })
    }

    /// Refuses quantised elements, whose integers it would be wrong to add up.
    #[inline]
    pub(super) fn plain_dtype(&self) -> Result<DType> {
        let actual = self.element_type;
        let requested = actual.stored_as().unwrap_or(DType::U8).into();
        actual.dtype().ok_or(Error::WrongElementType { actual, requested })
    }

    /// Checks that every byte is 0 or 1.
    ///
    /// # Safety
    /// The region is in host memory, and no one is writing it.
    pub(super) unsafe fn check_bools(&self) -> Result<()> {
        // SAFETY: initialised bytes of the region, which the caller has borrowed.
        let bytes = unsafe {
            slice::from_raw_parts(self.base.as_ptr().add(self.start), self.end - self.start)
        };
        if bytes.iter().fold(0, |seen, byte| seen | byte) <= 1 {
            return Ok(());
        }
        let index = bytes.iter().position(|&byte| byte > 1).unwrap_or_default();
        Err(Error::InvalidBool { index: self.start + index, value: bytes[index] })
    }
}

/// The layout of a slice that holds exactly the elements of `shape`.
#[inline]
pub(crate) fn layout_of_slice(len: usize, shape: &[usize]) -> Result<Layout> {
    let layout = Layout::contiguous(shape)?;
    if layout.len() != len {
        let reason = format_args!("the shape {shape:?} has {} elements, not {len}", layout.len());
        return Err(Error::layout(reason));
    }
    Ok(layout)
}
