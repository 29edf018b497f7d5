//! The two ways to read the interpreter's memory.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::{ptr, slice};

use crate::exit::{self, Delay};

pub(super) const WORD: usize = size_of::<usize>();
/// An empty pipe takes this much without blocking.
const CHUNK: usize = libc::PIPE_BUF;

pub(super) trait Memory {
    /// `None` if they can't be read.
    fn bytes(&self, address: usize, len: usize) -> Option<Cow<'_, [u8]>>;

    #[inline]
    fn word(&self, address: usize) -> Option<usize> {
        word_at(&self.bytes(address, WORD)?, 0)
    }
}

#[inline]
pub(super) fn word_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(usize::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[inline]
pub(super) fn int_at(bytes: &[u8], offset: usize) -> Option<i32> {
    Some(i32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The address of this thread's state, or 0 if Python doesn't know the thread.
#[inline]
pub(super) fn thread_state() -> usize {
    // SAFETY: it only reads a thread-local, and needs neither the GIL nor a live interpreter.
    unsafe { pyo3::ffi::PyGILState_GetThisThreadState() }.expose_provenance()
}

/// Plain loads, for nothing but what a verified layout leads to from this thread's own state.
///
/// Only a thread itself pushes and pops its frames, and they keep their code, its names and its
/// line table alive. All that holds without the GIL, until Python ends and frees other threads.
pub(super) struct OwnThread {
    _keeps_python: Delay,
    on_this_thread: PhantomData<*const ()>,
}

impl OwnThread {
    #[inline]
    pub(super) fn new() -> Option<Self> {
        let _keeps_python = Delay::for_callback();
        (!exit::has_begun()).then_some(Self { _keeps_python, on_this_thread: PhantomData })
    }
}

impl Memory for OwnThread {
    #[inline]
    fn bytes(&self, address: usize, len: usize) -> Option<Cow<'_, [u8]>> {
        let start = (address != 0).then(|| ptr::with_exposed_provenance(address))?;
        // SAFETY: see the type's comment. Fields that other threads write, such as reference
        // counts, may lie in between but are never looked at.
        Some(unsafe { slice::from_raw_parts(start, len) }.into())
    }
}

/// Has the kernel copy through a pipe, so that a stale address is an error and no crash.
///
/// Unlike `process_vm_readv` and `/proc/self/mem`, no sandbox forbids that.
pub(super) struct Checked(PipeReader, PipeWriter);

impl Checked {
    pub(super) fn new() -> io::Result<Self> {
        io::pipe().map(|(reader, writer)| Self(reader, writer))
    }
}

impl Memory for Checked {
    fn bytes(&self, address: usize, len: usize) -> Option<Cow<'_, [u8]>> {
        address.checked_add(len).filter(|_| address != 0)?;
        let mut bytes = vec![0; len];
        for (index, chunk) in bytes.chunks_mut(CHUNK).enumerate() {
            let start = ptr::with_exposed_provenance(address + index * CHUNK);
            // SAFETY: the kernel checks the address, and only reads there.
            let written = unsafe { libc::write(self.1.as_raw_fd(), start, chunk.len()) };
            let written = usize::try_from(written).ok()?;
            (&self.0).read_exact(&mut chunk[..written]).ok()?;
            if written < chunk.len() {
                return None;
            }
        }
        Some(bytes.into())
    }
}
