//! Where an array's elements lie, and copying them to and from C order.

use std::ptr;

use rankwise_devices::DType;

use super::unusable::Unusable;

/// What an array has said about itself.
pub(super) struct Exported<H> {
    /// Keeps its memory where it is.
    pub(super) hold: H,
    pub(super) layout: Layout,
    /// What keeps it from being an output, if anything does.
    pub(super) unwritable: Option<&'static str>,
}

impl<H> Exported<H> {
    #[inline]
    pub(super) fn map<T>(self, wrap: impl FnOnce(H) -> T) -> Exported<T> {
        Exported { hold: wrap(self.hold), layout: self.layout, unwritable: self.unwritable }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Element {
    pub(super) dtype: DType,
    /// Whether its byte order is not the machine's.
    pub(super) is_swapped: bool,
}

impl Element {
    #[inline]
    pub(super) fn native(dtype: DType) -> Self {
        Self { dtype, is_swapped: false }
    }

    #[inline]
    pub(super) fn size(self) -> usize {
        self.dtype.size()
    }
}

#[derive(Clone, Copy, Debug)]
struct Axis {
    len: usize,
    /// In bytes.
    stride: isize,
}

#[derive(Debug)]
pub(super) struct Layout {
    /// The first element.
    pub(super) start: *mut u8,
    pub(super) element: Element,
    pub(super) len: usize,
    /// How many bytes lie back to back.
    run: usize,
    /// How the runs lie, innermost first. Empty if there is only one.
    axes: Vec<Axis>,
}

// SAFETY: it only describes memory, and its methods that touch that are unsafe.
unsafe impl Send for Layout {}
// SAFETY: as above.
unsafe impl Sync for Layout {}

impl Layout {
    pub(super) fn empty(element: Element) -> Self {
        Self { start: ptr::dangling_mut(), element, len: 0, run: 0, axes: Vec::new() }
    }

    /// `strides` count in units of `unit` bytes. Without them, it is in C order.
    #[inline]
    pub(super) fn new(
        start: *mut u8,
        element: Element,
        shape: &[isize],
        strides: Option<&[isize]>,
        unit: usize,
    ) -> Result<Self, Unusable> {
        if shape.contains(&0) {
            return Ok(Self::empty(element));
        }
        let grow = |bytes: isize, &len: &isize| bytes.checked_mul(len).filter(|_| len > 0);
        if shape.iter().try_fold(element.size() as isize, grow).is_none() || start.is_null() {
            return Err(Unusable::Because("has no memory, or an impossible shape".into()));
        }
        let mut layout = Self { start, element, len: 1, run: element.size(), axes: Vec::new() };
        for (index, &len) in shape.iter().enumerate().rev().filter(|(_, len)| **len > 1) {
            let (len, run) = (len as usize, layout.run as isize);
            let stride = strides.map_or(run, |strides| strides[index].wrapping_mul(unit as isize));
            layout.len *= len;
            if layout.axes.is_empty() && stride == run {
                layout.run *= len;
            } else {
                layout.axes.push(Axis { len, stride });
            }
        }
        Ok(layout)
    }

    /// Whether the library can use it as it lies.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.axes.is_empty() && !self.element.is_swapped
    }

    /// Whether two elements may share bytes, as those of a broadcast array do.
    #[inline]
    pub(super) fn repeats(&self) -> bool {
        if self.axes.is_empty() {
            return false;
        }
        let mut axes = self.axes.clone();
        axes.sort_by_key(|axis| axis.stride.unsigned_abs());
        let widen = |width: usize, axis: &Axis| {
            let stride = axis.stride.unsigned_abs();
            (stride >= width).then(|| width.saturating_add(stride.saturating_mul(axis.len - 1)))
        };
        axes.iter().try_fold(self.run, widen).is_none()
    }

    /// Fills `packed`, which has room for exactly all elements.
    ///
    /// # Safety
    /// The elements must be readable.
    pub(super) unsafe fn pack(&self, packed: &mut [u8]) {
        let into = packed.as_mut_ptr();
        self.each_run(packed.len(), |run, offset, len| {
            // SAFETY: the run is the array's, and `each_run` stays within `packed`.
            unsafe { self.copy(run, into.add(offset), len) }
        });
    }

    /// Writes the first elements from `packed`.
    ///
    /// # Safety
    /// The elements must be writable.
    pub(super) unsafe fn unpack(&self, packed: &[u8]) {
        self.each_run(packed.len(), |run, offset, len| {
            // SAFETY: as in `pack`.
            unsafe { self.copy(packed.as_ptr().add(offset), run, len) }
        });
    }

    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    #[inline(always)]
    unsafe fn copy(&self, from: *const u8, into: *mut u8, len: usize) {
        // SAFETY: the caller's promise. A constant length spares single elements a call.
        unsafe {
            match len {
                4 => ptr::copy_nonoverlapping(from, into, 4),
                8 => ptr::copy_nonoverlapping(from, into, 8),
                _ => ptr::copy_nonoverlapping(from, into, len),
            }
            if self.element.is_swapped {
                let numbers = std::slice::from_raw_parts_mut(into, len);
                numbers
                    .chunks_exact_mut(self.element.dtype.component().size())
                    .for_each(<[u8]>::reverse);
            }
        }
    }

    /// Visits the runs in C order, up to `bytes` in all, with each one's offset and length.
    #[inline(always)]
    fn each_run(&self, bytes: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
        let mut index = vec![0; self.axes.len()];
        let (mut run, mut offset) = (self.start, 0);
        let bytes = bytes.min(self.len * self.element.size());
        while offset < bytes {
            visit(run, offset, self.run.min(bytes - offset));
            offset += self.run;
            for (axis, index) in self.axes.iter().zip(&mut index) {
                (run, *index) = (run.wrapping_offset(axis.stride), *index + 1);
                if *index < axis.len {
                    break;
                }
                run = run.wrapping_offset(axis.stride.wrapping_mul(-(axis.len as isize)));
                *index = 0;
            }
        }
    }
}

/// The `len` values at `start`, or `None` if that is null.
///
/// # Safety
/// Any other pointer must lead to that many values, which last as long as the result.
#[inline]
pub(super) unsafe fn values<'a>(start: *const isize, len: usize) -> Option<&'a [isize]> {
    // SAFETY: the caller's promise.
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, len) })
}
