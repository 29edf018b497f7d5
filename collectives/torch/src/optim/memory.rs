//! Shared buffers for an optimiser's weights, gradients and state.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{io, mem, ptr};

use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MREMAP_FIXED, MREMAP_MAYMOVE};
use pyo3::prelude::*;
use rankwise_collectives::SharedBuffer;

use crate::arrays::{PyGroup, refusal};

/// A start and a length, in bytes.
type Span = (usize, usize);

/// Zeroed bytes, whose pages take memory only once touched. Making it is a collective.
#[pyclass(module = "rankwise._native")]
#[derive(Debug)]
pub(super) struct HostMemory {
    /// Of this rank's own bytes.
    #[pyo3(get)]
    address: usize,
    /// Of each rank's, or none if they can't share memory.
    #[pyo3(get)]
    addresses: Vec<usize>,
    /// While private pages stand at `address`: the shared ones, and what was copied from them.
    aside: Option<(Pages, Vec<Span>)>,
    buffer: SharedBuffer<u8>,
}

#[pymethods]
impl HostMemory {
    #[new]
    fn new(group: &Bound<'_, PyGroup>, size: usize) -> PyResult<Self> {
        let mut buffer = PyGroup::call(group, |group| group.shared_buffer::<u8>(size))?;
        Ok(Self {
            address: buffer.as_mut_ptr().expose_provenance(),
            addresses: (0..)
                .map_while(|it| buffer.address_of(it))
                .map(<*mut u8>::expose_provenance)
                .collect(),
            aside: None,
            buffer,
        })
    }

    /// Makes this rank's bytes private, at the same address. Only `spans` keep their values.
    fn unshare(&mut self, spans: Vec<Span>) -> PyResult<()> {
        let len = self.buffer.len();
        if spans.iter().any(|&(start, size)| start.saturating_add(size) > len) {
            return Err(refusal("a span lies outside its memory"));
        }
        if self.aside.is_none() && self.buffer.is_shared() && len > 0 {
            let shared = Pages::alias(self.address, len)?;
            // SAFETY: the buffer's mapping is ours, and the spans lie in it.
            unsafe { Pages::private(len)?.replace(self.address, &spans)? };
            self.aside = Some((shared, spans));
        }
        Ok(())
    }

    /// Undoes `unshare`, with the values that its spans have now.
    fn share(&mut self) -> PyResult<()> {
        if let Some((shared, spans)) = &self.aside {
            // SAFETY: as in `unshare`.
            unsafe { Pages::alias(shared.address, shared.len)?.replace(self.address, spans)? };
            self.aside = None;
        }
        Ok(())
    }
}

/// A mapping that nothing else refers to.
#[derive(Debug)]
struct Pages {
    address: usize,
    len: usize,
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

fn mapped(result: *mut c_void) -> io::Result<usize> {
    match result {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        _ => Ok(result.expose_provenance()),
    }
}

impl Pages {
    fn private(len: usize) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let address = mapped(unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) })?;
        Ok(Self { address, len })
    }

    /// A second mapping of the shared pages at `address`.
    fn alias(address: usize, len: usize) -> io::Result<Self> {
        // SAFETY: with an old length of 0 nothing is unmapped, and the kernel picks an unused address.
        let address = mapped(unsafe { libc::mremap(pointer(address), 0, len, MREMAP_MAYMOVE) })?;
        Ok(Self { address, len })
    }

    /// Copies `spans` from the pages at `target`, and takes their place at one stroke.
    ///
    /// # Safety
    /// The caller owns as many pages there, which nothing writes meanwhile. The spans lie in them.
    unsafe fn replace(self, target: usize, spans: &[Span]) -> io::Result<()> {
        let Self { address, len } = self;
        for &(start, size) in spans {
            // SAFETY: the caller's promise.
            unsafe { libc::memcpy(pointer(address + start), pointer(target + start), size) };
        }
        let flags = MREMAP_MAYMOVE | MREMAP_FIXED;
        // SAFETY: the caller's promise, and the values that anybody refers to stay the same.
        mapped(unsafe { libc::mremap(pointer(address), len, len, flags, pointer(target)) })?;
        mem::forget(self);
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to them.
        unsafe { libc::munmap(pointer(self.address), self.len) };
    }
}
