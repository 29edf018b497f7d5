//! Where the benchmark's buffers live.

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use rankwise_collectives::{ProcessGroup, SharedBuffer};

use super::pattern::Sample;

pub enum Storage<T: Sample> {
    Heap(Vec<T>),
    Shared(SharedBuffer<T>),
}

impl<T: Sample> Storage<T> {
    /// Every rank must call this.
    pub fn new(group: &ProcessGroup, len: usize, shared: bool) -> Result<Self> {
        if shared {
            return Ok(Self::Shared(group.shared_buffer(len)?));
        }
        let mut heap = Vec::new();
        heap.try_reserve_exact(len).with_context(|| format!("cannot allocate {len} elements"))?;
        heap.resize(len, T::default());
        Ok(Self::Heap(heap))
    }
}

impl<T: Sample> Deref for Storage<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Heap(heap) => heap,
            Self::Shared(shared) => shared,
        }
    }
}

impl<T: Sample> DerefMut for Storage<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Heap(heap) => heap,
            Self::Shared(shared) => shared,
        }
    }
}
