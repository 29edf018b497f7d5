//! A tensor that owns its memory, or a share of it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::region::Region;
use crate::{Block, Device, DeviceId, ElementType, Error, Layout, Result};
use crate::{Stream, TensorMut, TensorRef};

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;

/// Elements on a device, under a [`Layout`].
///
/// Clones, reshapes and slices share the memory, and only a tensor that shares it with no other
/// can be written. New memory is aligned to 64 bytes.
///
/// On a GPU, the default stream of its [device](Self::device) is its *home stream*. The elements
/// are as the work queued there leaves them, and the memory is reused only after that work.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    region: Region,
    layout: Layout,
}

struct Storage {
    device: Device,
    /// Taken only on drop. Foreign memory has none.
    block: Option<Block>,
    _foreign_owner: Option<Box<dyn Send + Sync>>,
}

impl Storage {
    /// Takes the block, after whoever had it last, and gives the region of its first `end` bytes.
    #[inline]
    fn claim(
        device: &Device,
        mut block: Block,
        end: usize,
        element_type: ElementType,
    ) -> Result<(Arc<Storage>, Region, bool)> {
        let claimed = block.claim(device.stream());
        let (base, is_zero) = block.touch();
        let region = Region::new(base, end, block.device(), element_type);
        let region = Region { is_pinned: block.is_pinned(), ..region };
        let storage = Storage { device: device.clone(), block: Some(block), _foreign_owner: None };
        claimed.map(|()| (Arc::new(storage), region, is_zero))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        let free = |block| self.device.allocator().free(block);
        match self.device.stream().gpu() {
            Some(gpu) => drop(block.free_after(gpu, free)),
            None => free(block),
        }
    }
}

impl Tensor {
    /// A contiguous tensor whose bytes are all 0. A quantised one therefore holds the integer 0,
    /// whatever its zero point.
    ///
    /// # Errors
    /// If the shape is too large, or memory runs out.
    pub fn zeros(
        device: &Device,
        element_type: impl Into<ElementType>,
        shape: &[usize],
    ) -> Result<Tensor> {
        Self::allocate(device, element_type.into(), shape, true)
    }

    /// A contiguous tensor of valid but unspecified values, which saves clearing reused memory.
    ///
    /// # Errors
    /// As [`zeros`](Self::zeros).
    pub fn for_overwrite(
        device: &Device,
        element_type: impl Into<ElementType>,
        shape: &[usize],
    ) -> Result<Tensor> {
        let element_type = element_type.into();
        // Old bytes may not be `bool`s, and would show in the spare half of a last byte.
        let clear = element_type.is_bool() || element_type.bits() == 4;
        Self::allocate(device, element_type, shape, clear)
    }

    fn allocate(
        device: &Device,
        element_type: ElementType,
        shape: &[usize],
        clear: bool,
    ) -> Result<Tensor> {
        let layout = Layout::contiguous(shape)?;
        let bytes = element_type.bytes(layout.len()).ok_or_else(|| {
            Error::layout(format_args!("the shape {shape:?} of {element_type} is too large"))
        })?;
        let block = device.allocator().allocate_on(bytes, ALIGNMENT, device.stream())?;
        let suits = block.len() >= bytes
            && block.address().is_multiple_of(ALIGNMENT)
            && block.device() == device.id();
        if !suits {
            let reason = format!("the allocator gave {block:?} for an alignment of {ALIGNMENT}");
            device.allocator().free(block);
            return Err(Error::AllocationFailed { device: device.id(), bytes, reason });
        }
        let (storage, region, is_zero) = Storage::claim(device, block, bytes, element_type)?;
        if clear && !is_zero {
            match device.stream().gpu() {
                // SAFETY: the block has that many bytes on this GPU, and is this stream's alone.
                Some(gpu) => unsafe { gpu.clear(region.base.as_ptr(), bytes)? },
                // SAFETY: the block has that many bytes of host memory, and is ours alone.
                None => unsafe { region.base.write_bytes(0, bytes) },
            }
        }
        Ok(Self { storage, region, layout })
    }

    /// A contiguous tensor of what `block` holds, without a copy. The block should come from the
    /// device's allocator, to which it goes back. Any byte but 0 becomes a true `bool`.
    ///
    /// # Errors
    /// If the block is too short, is not aligned to 64 bytes, or is on another device.
    pub fn from_block(
        device: &Device,
        block: Block,
        element_type: impl Into<ElementType>,
        shape: &[usize],
    ) -> Result<Tensor> {
        let (element_type, len) = (element_type.into(), block.len());
        let (address, actual) = (block.address(), block.device());
        let (storage, region, _) = Storage::claim(device, block, 0, element_type)?;
        if actual != device.id() {
            return Err(Error::WrongDevice { expected: device.id(), actual });
        } else if !address.is_multiple_of(ALIGNMENT) {
            return Err(Error::Misaligned { address, alignment: ALIGNMENT });
        }
        let layout = Layout::contiguous(shape)?;
        let end = element_type.bytes(layout.len()).filter(|&end| end <= len).ok_or_else(|| {
            Error::layout(format_args!("{len} bytes cannot hold {shape:?} of {element_type}"))
        })?;
        if element_type.is_bool() && actual == DeviceId::Cpu {
            // SAFETY: the block has that many initialised bytes of host memory, and is ours alone.
            let bytes = unsafe { std::slice::from_raw_parts_mut(region.base.as_ptr(), end) };
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(Self { storage, region: Region { end, ..region }, layout })
    }

    /// A tensor over memory that `owner` keeps alive, such as another framework's tensor. The layout
    /// counts from `start`. `owner` is dropped with the last handle, without waiting for a GPU.
    ///
    /// # Errors
    /// If the memory is too short or misaligned.
    ///
    /// # Safety
    /// Until `owner` is dropped, `start` points to `bytes` bytes on `device` that nothing else
    /// writes, or reads while this tensor is written. On a GPU all of that counts in the order of
    /// the device's stream. In host memory the bytes are initialised and, as `bool`s, all 0 or 1.
    pub unsafe fn from_foreign(
        device: &Device,
        start: *mut u8,
        bytes: usize,
        element_type: impl Into<ElementType>,
        layout: Layout,
        owner: impl Send + Sync + 'static,
    ) -> Result<Tensor> {
        let region = Region::foreign(device.id(), start, bytes, element_type.into(), &layout)?;
        let owner: Box<dyn Send + Sync> = Box::new(owner);
        let storage = Storage { device: device.clone(), block: None, _foreign_owner: Some(owner) };
        Ok(Self { storage: Arc::new(storage), region, layout })
    }

    /// The device from which its memory came.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.storage.device
    }

    /// The type of the elements.
    #[inline]
    pub fn element_type(&self) -> ElementType {
        self.region.element_type
    }

    /// Where the elements lie in its memory.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Whether no other tensor shares its memory.
    #[inline]
    pub fn is_unique(&self) -> bool {
        Arc::strong_count(&self.storage) == 1
    }

    /// Shares the memory under another layout.
    ///
    /// # Errors
    /// If it reaches outside the memory.
    pub fn with_layout(&self, layout: Layout) -> Result<Tensor> {
        self.region.locate(&layout)?;
        Ok(Self { layout, ..self.clone() })
    }

    /// Shares the memory as another type of the same size: to give integers a scale, for example.
    ///
    /// # Errors
    /// If the sizes differ, or a byte that would be a `bool` is over 1.
    pub fn with_element_type(&self, element_type: impl Into<ElementType>) -> Result<Tensor> {
        let (actual, requested) = (self.element_type(), element_type.into());
        if actual.bits() != requested.bits() {
            return Err(Error::WrongElementType { actual, requested });
        }
        // Checks any `bool`s. They stay valid: writing as another type needs the only handle.
        self.view_as(requested, self.layout)?;
        Ok(Self { region: self.region.retyped(requested, &self.layout)?, ..self.clone() })
    }

    /// Shares the memory under [`Layout::reshape`].
    ///
    /// # Errors
    /// As that does.
    pub fn reshape(&self, shape: &[usize]) -> Result<Tensor> {
        self.with_layout(self.layout.reshape(shape)?)
    }

    /// Shares the memory under [`Layout::permute`].
    ///
    /// # Errors
    /// As that does.
    pub fn permute(&self, axes: &[usize]) -> Result<Tensor> {
        self.with_layout(self.layout.permute(axes)?)
    }

    /// Shares the memory under [`Layout::slice`].
    ///
    /// # Errors
    /// As that does.
    pub fn slice(&self, axis: usize, range: Range<usize>, step: usize) -> Result<Tensor> {
        self.with_layout(self.layout.slice(axis, range, step)?)
    }

    /// Shares the memory under [`Layout::broadcast_to`].
    ///
    /// # Errors
    /// As that does.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Tensor> {
        self.with_layout(self.layout.broadcast_to(shape)?)
    }

    /// Borrows the elements.
    #[inline]
    pub fn as_ref(&self) -> TensorRef<'_> {
        // SAFETY: the layout was located, and writing needs this handle or its end.
        unsafe { TensorRef::new(self.region, self.layout, self.home()) }
    }

    /// Borrows the elements for writing.
    ///
    /// # Errors
    /// [`Error::Shared`] unless it [is unique](Self::is_unique); or if the layout is not
    /// [writable](Layout::is_writable).
    #[inline]
    pub fn as_mut(&mut self) -> Result<TensorMut<'_>> {
        self.require_unique()?;
        // SAFETY: the layout was located, and this is the only handle.
        unsafe { TensorMut::new(self.region, self.layout, self.home()) }
    }

    /// Borrows its memory as another type and layout.
    ///
    /// # Errors
    /// As [`TensorRef::view_as`].
    #[inline]
    pub fn view_as(
        &self,
        element_type: impl Into<ElementType>,
        layout: Layout,
    ) -> Result<TensorRef<'_>> {
        self.as_ref().view_as(element_type, layout)
    }

    /// Borrows its memory as another type and layout, for writing.
    ///
    /// # Errors
    /// [`Error::Shared`], and as [`TensorMut::view_as`].
    #[inline]
    pub fn view_mut_as(
        &mut self,
        element_type: impl Into<ElementType>,
        layout: Layout,
    ) -> Result<TensorMut<'_>> {
        self.require_unique()?;
        // SAFETY: this is the only handle.
        unsafe { TensorMut::retyped(self.region, element_type.into(), layout, self.home()) }
    }

    #[inline]
    fn home(&self) -> Option<&Stream> {
        (self.region.device != DeviceId::Cpu).then(|| self.storage.device.stream())
    }

    /// Also orders our writes after the reads of handles that other threads have dropped.
    #[inline]
    fn require_unique(&mut self) -> Result<()> {
        match Arc::get_mut(&mut self.storage) {
            Some(_) => Ok(()),
            None => Err(Error::Shared { handles: Arc::strong_count(&self.storage).max(2) }),
        }
    }
}

impl<'a> From<&'a Tensor> for TensorRef<'a> {
    #[inline]
    fn from(tensor: &'a Tensor) -> Self {
        tensor.as_ref()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.element_type(), self.layout, self.region.device)
    }
}
