//! Copies that a stream makes while the caller goes on.

use super::transfer::{copy, scatter};
use crate::view::repair_bools;
use crate::{DType, Device, DeviceId, Error, Layout, Pending, Result, Stream};
use crate::{Tensor, TensorMut, TensorRef};

impl Stream {
    /// Copies `source` into `target` after all earlier work of this stream and of their home
    /// streams, and holds back no other stream of this device. `target` comes back from [`Pending::wait`].
    ///
    /// Between a GPU and contiguous [pinned](Device::host) memory, the host touches no byte.
    ///
    /// # Errors
    /// As [`Tensor::as_mut`] and [`TensorMut::copy_from`]; [`Error::WrongDevice`] unless this is a
    /// stream of the target's GPU or, for a host target, of the source's device.
    pub fn start_copy(&self, source: &Tensor, mut target: Tensor) -> Result<Pending<Tensor>> {
        let (mut to, mut from) = (target.as_mut()?, source.as_ref());
        to.require_like(from)?;
        let actual = if to.device() == DeviceId::Cpu { from.device() } else { to.device() };
        if actual != self.device() {
            return Err(Error::WrongDevice { expected: self.device(), actual });
        }
        let source = source.clone();
        if self.gpu().is_none() {
            let copy = move || target.as_mut()?.copy_from(source.as_ref()).map(|()| target);
            return Ok(self.try_enqueue(copy));
        }
        // The task below owns both tensors, so nothing else writes or frees them meanwhile.
        for home in [&mut to.stream, &mut from.stream] {
            if let Some(other) = home.filter(|home| home.device() == actual && *home != self) {
                self.wait(&other.record()?)?;
                *home = Some(self);
            }
        }
        let mut landing = None;
        let queued = self.queue_owned(&mut to, from, &mut landing);
        let pending = self.try_enqueue(move || {
            drop(source);
            if let Some((mut span, layout)) = landing {
                let span = span.as_mut()?.into_slice::<u8>()?;
                if target.element_type().is_bool() {
                    repair_bools(span);
                }
                scatter(&mut target.as_mut()?, span, &layout)?;
            }
            Ok(target)
        });
        queued.map(|()| pending)
    }

    /// The caller keeps both tensors, and any `landing` for a host target, until the work has ended.
    fn queue_owned(
        &self,
        target: &mut TensorMut<'_>,
        source: TensorRef<'_>,
        landing: &mut Option<(Tensor, Layout)>,
    ) -> Result<()> {
        let (start, view) = (target.as_mut_ptr(), target.as_ref());
        let is_pinned = source.is_pinned() || view.is_pinned() && !view.element_type().is_bool();
        if is_pinned && view.is_whole() && source.is_whole() {
            // SAFETY: two spans of one length, which the caller keeps from all other use.
            return unsafe { self.copy_raw(start, source.as_ptr(), source.span()?) };
        } else if view.device() != DeviceId::Cpu {
            return copy(target, source);
        }
        let gathered = source.gathered()?;
        let source = gathered.as_ref().map_or(source, Tensor::as_ref);
        let span = Tensor::for_overwrite(&Device::of(self).host(), DType::U8, &[source.span()?])?;
        let (span, _) = landing.insert((span, *source.layout()));
        // SAFETY: as above; a gathered source is at home on this stream.
        unsafe { self.copy_raw(span.as_mut()?.as_mut_ptr(), source.as_ptr(), source.span()?) }
    }

    /// Copies `bytes` bytes after all earlier work. On a GPU's stream either side may be on the host
    /// or on any GPU, and the call may block unless host memory is [pinned](Device::host).
    ///
    /// # Errors
    /// If a GPU's driver refuses, or no thread can be started.
    ///
    /// # Safety
    /// From the end of the earlier work until the copy has ended, both ranges are valid and apart,
    /// nothing else writes the source or uses the target, and the target's type may hold those
    /// bytes. On the CPU's stream both are in host memory.
    pub unsafe fn copy_raw(&self, target: *mut u8, source: *const u8, bytes: usize) -> Result<()> {
        struct Ends(*mut u8, *const u8);
        // SAFETY: the caller's promise holds on any thread.
        unsafe impl Send for Ends {}
        let ends = Ends(target, source);
        match self.gpu() {
            _ if bytes == 0 => Ok(()),
            // SAFETY: the caller's promise.
            Some(gpu) => unsafe { gpu.copy(target, source, bytes) },
            None => self.submit(move || {
                let Ends(target, source) = { ends };
                // SAFETY: the caller's promise.
                unsafe { target.copy_from_nonoverlapping(source, bytes) };
                Ok(())
            }),
        }
    }
}
