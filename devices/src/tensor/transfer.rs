//! Everything that copies a tensor, whatever the layouts and devices.
//!
//! Work on borrowed memory goes to its home stream, or is joined with it. The borrow therefore lasts,
//! in that stream's order, for as long as the work does.

use super::copy::{self as host, simplify};
use super::rows::copy_strided;
use super::staging;
use crate::stream::GpuStream;
use crate::{DType, Device, DeviceId, Element, ElementType, Error, Layout, Result, Stream};
use crate::{Tensor, TensorMut, TensorRef};

impl Tensor {
    /// A copy of `elements`, which are in row-major order.
    ///
    /// # Errors
    /// Unless they are exactly the elements of `shape`, or if memory runs out.
    pub fn from_slice<T: Element>(
        device: &Device,
        elements: &[T],
        shape: &[usize],
    ) -> Result<Tensor> {
        TensorRef::from_slice(elements, shape)?.to_tensor(device)
    }

    /// A copy of `bytes`, which need not be aligned: elements in row-major order, each in the
    /// machine's byte order. Any byte but 0 is a true `bool`.
    ///
    /// # Errors
    /// Unless they are exactly the elements of `shape`, or if memory runs out.
    pub fn from_bytes(
        device: &Device,
        element_type: impl Into<ElementType>,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<Tensor> {
        let element_type = element_type.into();
        if element_type.bytes(Layout::contiguous(shape)?.len()) != Some(bytes.len()) {
            let reason = format_args!("{} bytes are not {shape:?} of {element_type}", bytes.len());
            return Err(Error::layout(reason));
        }
        if element_type.is_bool() && device.id() != DeviceId::Cpu {
            return Self::from_bytes(&Device::cpu(), element_type, shape, bytes)?.to_device(device);
        }
        let mut tensor = Self::for_overwrite(device, element_type, shape)?;
        if device.id() != DeviceId::Cpu {
            let source = TensorRef::from_slice(bytes, &[bytes.len()])?;
            tensor.view_mut_as(DType::U8, *source.layout())?.copy_from(source)?;
        } else if element_type.is_bool() {
            tensor.as_mut()?.view_mut()?.write(|target| target.copy_from_slice(bytes));
        } else {
            tensor.as_mut()?.bytes_mut()?.copy_from_slice(bytes);
        }
        Ok(tensor)
    }

    /// A clone if it is contiguous from the start of a byte, and otherwise a copy that is.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn contiguous(&self) -> Result<Tensor> {
        if self.layout().is_packed(self.element_type()) {
            return Ok(self.clone());
        }
        self.as_ref().to_tensor(self.device())
    }

    /// A contiguous copy on `device`, which shares nothing even if that is its own device.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        self.as_ref().to_tensor(device)
    }

    /// Copies the elements into a vector, in row-major order.
    ///
    /// # Errors
    /// As [`TensorRef::to_vec`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.as_ref().to_vec()
    }

    /// As [`as_mut`](Self::as_mut), but first becomes a copy if it could not be written.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn make_mut(&mut self) -> Result<TensorMut<'_>> {
        if !(self.is_unique() && self.layout().is_writable()) {
            *self = self.to_device(self.device())?;
        }
        self.as_mut()
    }
}

impl TensorMut<'_> {
    /// Sets every byte to 0. On a GPU this is queued on the home stream.
    ///
    /// # Errors
    /// Unless the elements are contiguous from the start of a byte.
    pub fn clear(&mut self) -> Result<()> {
        self.region.require_packed(self.layout())?;
        if self.device() != DeviceId::Cpu {
            let (start, view) = (self.as_mut_ptr(), self.as_ref());
            // SAFETY: exclusively borrowed bytes, on their home stream.
            return unsafe { view.home()?.1.clear(start, view.span()?) };
        }
        self.spanned()?.fill(0);
        Ok(())
    }

    /// Copies every element of `source` to the same index here, whatever the two layouts and
    /// devices are. A copy to a GPU is queued on the home stream; one to the host is waited for.
    ///
    /// # Errors
    /// If the shapes or the element types differ, or a GPU fails.
    pub fn copy_from(&mut self, source: TensorRef<'_>) -> Result<()> {
        self.require_like(source)?;
        if (self.device(), source.device()) != (DeviceId::Cpu, DeviceId::Cpu) {
            return copy(self, source);
        }
        scatter(self, source.spanned()?, source.layout())
    }

    #[inline]
    pub(super) fn require_like(&self, source: TensorRef<'_>) -> Result<()> {
        let (actual, requested) = (source.element_type(), self.element_type());
        if actual != requested {
            return Err(Error::WrongElementType { actual, requested });
        }
        if source.shape() != self.shape() {
            let (expected, actual) = (self.shape().to_vec(), source.shape().to_vec());
            return Err(Error::WrongShape { expected, actual });
        }
        Ok(())
    }
}

impl<'a> TensorRef<'a> {
    /// Copies the elements into a vector, in row-major order. It waits for a GPU's home stream.
    ///
    /// # Errors
    /// If they are not stored as `T`s, or memory runs out.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.region.require_stored_as(T::DTYPE)?;
        let (len, mut elements) = (self.layout().len(), Vec::new());
        elements.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { dtype: T::DTYPE, len })?;
        if self.layout().is_contiguous() && self.device() == DeviceId::Cpu {
            elements.extend_from_slice(self.as_slice()?);
        } else {
            // SAFETY: zero bytes are a value of every element type.
            elements.resize(len, unsafe { std::mem::zeroed() });
            let stored = self.view_as(T::DTYPE, *self.layout())?;
            TensorMut::from_slice(&mut elements, self.shape())?.copy_from(stored)?;
        }
        Ok(elements)
    }

    /// Copies the elements into a new contiguous tensor on `device`.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        let mut tensor = Tensor::for_overwrite(device, self.element_type(), self.shape())?;
        tensor.as_mut()?.copy_from(*self)?;
        Ok(tensor)
    }

    fn home(&self) -> Result<(&'a Stream, &'a dyn GpuStream)> {
        let home = self.stream.and_then(|stream| Some((stream, stream.gpu()?)));
        home.ok_or(Error::NoStream { device: self.device() })
    }

    /// The number of bytes from the first element to the last.
    pub(super) fn span(&self) -> Result<usize> {
        Ok(self.region.locate(self.layout())?.len())
    }

    /// Whether its span is its elements in order, and nothing else.
    pub(super) fn is_whole(&self) -> bool {
        let layout = self.layout();
        let are_even = layout.offset().is_multiple_of(2) && layout.len().is_multiple_of(2);
        layout.is_contiguous() && (self.element_type().bits() > 4 || are_even)
    }

    /// A contiguous copy beside it, unless it is so already or cannot be made so where it is.
    pub(super) fn gathered(&self) -> Result<Option<Tensor>> {
        if self.layout().is_contiguous() || self.element_type().bits() == 4 {
            return Ok(None);
        }
        self.to_tensor(&self.stream.map_or_else(Device::cpu, Device::of)).map(Some)
    }

    /// Its span in host memory, with valid `bool`s.
    fn span_on_host(&self) -> Result<Tensor> {
        let mut span = Tensor::for_overwrite(&Device::cpu(), DType::U8, &[self.span()?])?;
        let bytes = span.as_mut()?.into_slice::<u8>()?;
        if self.device() == DeviceId::Cpu {
            bytes.copy_from_slice(self.spanned()?);
        } else {
            let are_bools = self.element_type().is_bool();
            // SAFETY: borrowed bytes, on their home stream.
            unsafe { staging::download(self.home()?.1, bytes, self.as_ptr(), are_bools)? };
        }
        Ok(span)
    }
}

/// The two have one shape and type, and one at least is on a GPU.
#[cold]
pub(super) fn copy(target: &mut TensorMut<'_>, source: TensorRef<'_>) -> Result<()> {
    if source.layout().is_empty() {
        return Ok(());
    }
    if target.device() == DeviceId::Cpu {
        let gathered = source.gathered()?;
        return download(target, gathered.as_ref().map_or(source, Tensor::as_ref));
    }
    let (start, view) = (target.as_mut_ptr(), target.as_ref());
    let (stream, gpu) = view.home()?;
    if view.element_type().bits() == 4 && !(view.is_whole() && source.is_whole()) {
        return through_host(target, source);
    }
    if source.device() == view.device() {
        let size = view.element_type().bits() / 8;
        let queued = stream.borrowing([source.home()?.0], || {
            if view.is_whole() && source.is_whole() {
                // SAFETY: two borrowed spans of one length, in the order of both home streams.
                return unsafe { gpu.copy(start, source.as_ptr(), view.span()?) }.map(|()| true);
            }
            let (axes, rank) = simplify(view.layout(), source.layout());
            // SAFETY: as above; the axes name the elements of each.
            unsafe { copy_strided(gpu, start, source.as_ptr(), size, &axes[..rank]) }
        })??;
        return if queued { Ok(()) } else { through_host(target, source) };
    }
    if !view.is_whole() {
        let landed = source.to_tensor(&Device::of(stream))?;
        return copy(target, landed.as_ref());
    }
    let gathered = source.gathered()?;
    let source = gathered.as_ref().map_or(source, Tensor::as_ref);
    if source.device() == DeviceId::Cpu {
        // SAFETY: the target's span is as long, and this is its home stream.
        return unsafe { staging::upload(gpu, start, source.spanned()?) };
    }
    // SAFETY: two borrowed spans of one length, in the order of both home streams.
    let fetch = || unsafe { gpu.fetch(start, source.as_ptr(), view.span()?, source.device()) };
    stream.borrowing([source.home()?.0], fetch)?
}

fn download(target: &mut TensorMut<'_>, source: TensorRef<'_>) -> Result<()> {
    let (gpu, are_bools) = (source.home()?.1, source.element_type().is_bool());
    if !(target.as_ref().is_whole() && source.is_whole()) {
        return scatter(target, source.span_on_host()?.as_ref().bytes()?, source.layout());
    }
    if !target.as_ref().is_pinned() || are_bools {
        // SAFETY: the source's span is as long, and this is its home stream.
        return unsafe { staging::download(gpu, target.spanned()?, source.as_ptr(), are_bools) };
    }
    // SAFETY: as above, and the target stays borrowed until the stream is idle or has failed.
    unsafe { gpu.copy(target.as_mut_ptr(), source.as_ptr(), source.span()?)? };
    gpu.synchronize()
}

/// Fills a host tensor from the span of `layout`, in which any `bool`s are valid.
pub(super) fn scatter(target: &mut TensorMut<'_>, span: &[u8], layout: &Layout) -> Result<()> {
    let (bits, to) = (target.element_type().bits(), *target.layout());
    host::copy(bits, target.spanned()?, &to, span, layout);
    Ok(())
}

/// For what the driver's copies cannot express, such as half a byte. It waits for both streams.
fn through_host(target: &mut TensorMut<'_>, source: TensorRef<'_>) -> Result<()> {
    let (start, view) = (target.as_mut_ptr(), target.as_ref());
    let (from, mut to) = (source.span_on_host()?, view.span_on_host()?);
    let (bits, to) = (view.element_type().bits(), to.as_mut()?.into_slice::<u8>()?);
    host::copy(bits, to, view.layout(), from.as_ref().bytes()?, source.layout());
    // SAFETY: the whole span is borrowed exclusively, gaps included, and this is its home stream.
    unsafe { staging::upload(view.home()?.1, start, to) }
}
