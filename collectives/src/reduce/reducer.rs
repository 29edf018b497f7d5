//! A reduction bound to its dtype, and the safe ways to call it.

use std::{ptr, slice};

use rankwise_devices::{DType, float_mode};

use super::convert::{narrow, widen};
use super::kernel::{Kernel, Scaling};
use super::op::ReduceOp;
use super::table::Kernels;

/// The partial results that are kept on the stack at a time, for kernels that take an accumulator.
const BLOCK_BYTES: usize = 4096;

/// The kernels for one dtype, operation and number of ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reducer {
    kernels: Kernels,
    scaling: Scaling,
    dtype: DType,
    op: ReduceOp,
    ranks: usize,
}

impl Reducer {
    /// Returns `None` if `op` has no meaning for `dtype`.
    #[inline]
    pub(crate) fn new(dtype: DType, op: ReduceOp, ranks: usize) -> Option<Self> {
        Some(Self::with_kernels(Kernels::fastest(dtype, op)?, dtype, op, ranks))
    }

    #[inline]
    pub(super) fn with_kernels(kernels: Kernels, dtype: DType, op: ReduceOp, ranks: usize) -> Self {
        let scaling = match op {
            ReduceOp::ScaledSum(scale) => Scaling::Multiply(scale),
            // The reciprocal of a power of two is exact, so the product equals the quotient.
            ReduceOp::Avg if !dtype.is_integer() && ranks.is_power_of_two() => {
                Scaling::Multiply(1.0 / ranks as f64)
            }
            _ => Scaling::Divide(ranks.max(1) as u64),
        };
        Self { kernels, scaling, dtype, op, ranks }
    }

    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub(crate) fn element_size(&self) -> usize {
        self.dtype.size()
    }

    /// The same reduction of the dtype's accumulator, if partial results would lose something here.
    #[inline]
    pub(crate) fn widened(&self) -> Option<Self> {
        let is_exact = matches!(self.op, ReduceOp::Min | ReduceOp::Max);
        let wide = Some(self.dtype.accumulator()).filter(|&wide| wide != self.dtype && !is_exact);
        Self::new(wide?, self.op, self.ranks)
    }

    /// Stores the left fold of `sources` to every target, averaged or scaled if `finish`.
    ///
    /// # Safety
    /// There is at least one source, and `bytes` is a whole number of elements. Each source can be
    /// read, and each target written, for `bytes` bytes. A target either equals a source or
    /// overlaps none. No alignment is needed.
    #[inline]
    pub(crate) unsafe fn fold_raw(
        &self,
        sources: &[*const u8],
        targets: &[*mut u8],
        bytes: usize,
        finish: bool,
    ) {
        debug_assert!(bytes.is_multiple_of(self.element_size()));
        let kernel = match self.kernels.scaled {
            Some(scaled) if finish => scaled,
            _ => self.kernels.plain,
        };
        // Any thread of any rank may be the one that folds an element.
        // SAFETY: the caller's contract is the kernel's, and `Kernels` suit this CPU.
        float_mode::standard(|| unsafe {
            if self.kernels.are_wide {
                return self.fold_widened(kernel, sources, targets, bytes);
            }
            kernel(sources, targets, bytes, &self.scaling)
        })
    }

    /// [`fold_raw`](Self::fold_raw) in the accumulator, with `last` as the last source's kernel.
    ///
    /// A block is read from all sources before any of it is written, so a target may be a source.
    #[inline(never)]
    unsafe fn fold_widened(
        &self,
        last: Kernel,
        sources: &[*const u8],
        targets: &[*mut u8],
        bytes: usize,
    ) {
        let growth = self.dtype.accumulator().size() / self.element_size();
        let (mut partial, mut next) = ([0; BLOCK_BYTES], [0; BLOCK_BYTES]);
        for start in (0..bytes).step_by(BLOCK_BYTES / growth) {
            let len = (bytes - start).min(BLOCK_BYTES / growth);
            let (partial, next) = (&mut partial[..len * growth], &mut next[..len * growth]);
            for (index, source) in sources.iter().enumerate() {
                // SAFETY: the block lies within `bytes`, and nothing writes it while it is borrowed.
                let block = unsafe { slice::from_raw_parts(source.add(start), len) };
                widen(self.dtype, block, if index == 0 { partial } else { next });
                let (is_last, into) = (index + 1 == sources.len(), partial.as_mut_ptr());
                if index > 0 || is_last {
                    let kernel = if is_last { last } else { self.kernels.plain };
                    let operands = &[into, next.as_ptr()][..=index.min(1)];
                    // SAFETY: separate blocks of whole accumulators, which these kernels take.
                    unsafe { kernel(operands, &[into], next.len(), &self.scaling) };
                }
            }
            narrow(self.dtype, partial, &mut next[..len]);
            for target in targets {
                // SAFETY: the block lies within `bytes`.
                unsafe { ptr::copy_nonoverlapping(next.as_ptr(), target.add(start), len) };
            }
        }
    }

    /// `target = target op source`, averaged or scaled if `finish`.
    #[inline]
    pub(crate) fn combine(&self, target: &mut [u8], source: &[u8], finish: bool) {
        let bytes = self.checked_len(target);
        assert_eq!(source.len(), bytes);
        let target = target.as_mut_ptr();
        // SAFETY: two slices of `bytes` bytes, one of them exclusive.
        unsafe { self.fold_raw(&[target, source.as_ptr()], &[target], bytes, finish) }
    }

    /// Stores the finished left fold of `sources` to `target`. A source of `None` stands for what
    /// `target` held before.
    #[inline]
    pub(crate) fn fold<'a>(
        &self,
        target: &mut [u8],
        sources: impl Iterator<Item = Option<&'a [u8]>>,
        pointers: &mut Pointers,
    ) {
        let bytes = self.checked_len(target);
        let target = target.as_mut_ptr();
        pointers.sources.clear();
        for source in sources {
            assert_eq!(source.map_or(bytes, <[u8]>::len), bytes);
            pointers.sources.push(source.map_or(target.cast_const(), <[u8]>::as_ptr));
        }
        assert!(!pointers.sources.is_empty(), "a fold needs a source");
        // SAFETY: every pointer is from a slice of `bytes` bytes that is borrowed for this call,
        // and the target's borrow is exclusive.
        unsafe { self.fold_raw(&pointers.sources, &[target], bytes, true) }
    }

    /// Stores the finished left fold of `all` back to the one at index `only`, or to each of them.
    #[inline]
    pub(crate) fn fold_in_place<'a>(
        &self,
        all: impl Iterator<Item = &'a mut [u8]>,
        only: Option<usize>,
        pointers: &mut Pointers,
    ) {
        let Pointers { sources, targets } = pointers;
        let mut bytes = None;
        sources.clear();
        targets.clear();
        for (index, elements) in all.enumerate() {
            assert_eq!(elements.len(), *bytes.get_or_insert(self.checked_len(elements)));
            let start = elements.as_mut_ptr();
            sources.push(start);
            targets.extend(only.is_none_or(|only| only == index).then_some(start));
        }
        // SAFETY: every pointer is from an exclusive slice of `bytes` bytes.
        unsafe { self.fold_raw(sources, targets, bytes.unwrap_or(0), true) }
    }

    /// Averages or scales a sum over all ranks.
    #[inline]
    pub(crate) fn finish(&self, elements: &mut [u8]) {
        if self.kernels.scaled.is_some() {
            let bytes = self.checked_len(elements);
            let start = elements.as_mut_ptr();
            // SAFETY: one exclusive slice is both source and target.
            unsafe { self.fold_raw(&[start], &[start], bytes, true) }
        }
    }

    #[inline]
    fn checked_len(&self, elements: &[u8]) -> usize {
        assert_eq!(elements.len() & (self.element_size() - 1), 0, "a partial element");
        elements.len()
    }
}

/// Room for the operands of a fold, kept between calls so that none allocates.
#[derive(Debug, Default)]
pub(crate) struct Pointers {
    pub(crate) sources: Vec<*const u8>,
    pub(crate) targets: Vec<*mut u8>,
}

// SAFETY: the pointers are followed only within the call that stored them.
unsafe impl Send for Pointers {}

impl Pointers {
    pub(crate) fn with_capacity(sources: usize) -> Self {
        Self { sources: Vec::with_capacity(sources), targets: Vec::with_capacity(sources) }
    }
}
