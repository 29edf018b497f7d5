//! Buffers that the ranks of a host can reach without copying.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rankwise_devices::{Buffer, BufferMut, Element, HostBuffer, View, ViewMut};
use rankwise_transport::shm::Window;

#[derive(Debug)]
pub(crate) enum Memory {
    Shared(Arc<Window>),
    Private(HostBuffer),
}

/// A zeroed buffer from [`ProcessGroup::shared_buffer`](crate::ProcessGroup::shared_buffer).
///
/// Between operations it is an ordinary slice, which no other rank touches. It may outlive its
/// group.
///
/// When every rank passes at least 4 KiB of the same shared buffer to a collective of its group,
/// the ranks work on each other's data in place. That holds for `all_reduce`, `reduce` and
/// `broadcast`, for the input of `all_gather`, `reduce_scatter` and `all_to_all`, and for either
/// buffer of `all_reduce_update`. In every other case it acts as a plain buffer, as does one of over 1 TiB.
///
/// If such an operation fails, the buffer is cut off from the other ranks before the call returns,
/// so a frozen peer that wakes up later can't change it. Its address stays the same. If the kernel
/// refuses that remapping, the process aborts, since nothing else would be sound.
pub struct SharedBuffer<T> {
    memory: Memory,
    len: usize,
    ranks: usize,
    element: PhantomData<T>,
}

impl<T: Element> SharedBuffer<T> {
    /// `memory` must be new, and made for `len` elements of `T` on each of `ranks` ranks.
    pub(crate) fn new(memory: Memory, len: usize, ranks: usize) -> Self {
        Self { memory, len, ranks, element: PhantomData }
    }

    /// Whether it lies in shared memory. If the group spans hosts, or cannot share memory, it is an
    /// ordinary buffer, which works the same but saves no copies.
    pub fn is_shared(&self) -> bool {
        matches!(self.memory, Memory::Shared(_))
    }

    /// Where this process finds the elements of `rank`, if the buffer is shared and has that rank.
    ///
    /// The address holds for as long as this buffer, whatever becomes of that rank. Whoever uses it
    /// must keep the ranks from racing, with barriers for example, also against the owner's slices.
    pub fn address_of(&self, rank: usize) -> Option<*mut T> {
        match &self.memory {
            Memory::Shared(window) if rank < self.ranks => {
                window.peer(rank, 0, self.len * size_of::<T>()).map(<*mut u8>::cast)
            }
            _ => None,
        }
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.memory {
            // SAFETY: as in `deref_mut`.
            Memory::Shared(window) => unsafe {
                std::slice::from_raw_parts(window.own().cast(), self.len)
            },
            Memory::Private(buffer) => buffer.as_slice().unwrap_or_default(),
        }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.memory {
            // SAFETY: the mapping is page-aligned, long enough, and starts as zeroes, which are valid
            // for every element type. Peers write it only while a collective holds this borrow.
            Memory::Shared(window) => unsafe {
                std::slice::from_raw_parts_mut(window.own().cast(), self.len)
            },
            Memory::Private(buffer) => buffer.as_mut_slice().unwrap_or_default(),
        }
    }
}

impl<T: Element> Buffer for SharedBuffer<T> {
    type Element = T;

    #[inline]
    fn view(&self) -> View<'_> {
        View::from(&self[..])
    }
}

impl<T: Element> BufferMut for SharedBuffer<T> {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::from(&mut self[..])
    }
}

impl<T: Element> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "SharedBuffer([{}; {}], {})",
            T::DTYPE,
            self.len,
            if self.is_shared() { "shared" } else { "private" }
        )
    }
}
