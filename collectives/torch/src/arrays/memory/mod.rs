//! Python's arrays as the library's buffers.
//!
//! An array stands for its elements in C order and in the machine's byte order. One that doesn't
//! lie like that, or that overlaps an output of its call, goes through a copy.
#![allow(unsafe_code)]

mod buffer;
mod dlpack;
mod layout;
mod unusable;

use std::ops::Range;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use rankwise_collectives::{
    Buffer, BufferMut, DType, Dynamic, HostBuffer, RawBuffer, View, ViewMut,
};

use self::layout::{Element, Exported, Layout};
use self::unusable::Unusable;
use super::errors::{refusal, type_name};

/// What an operation does with an array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Access {
    Read,
    /// It only reads, but takes a mutable buffer, as a broadcast's root does.
    ReadAsMut,
    Write,
}

/// Keeps an array's memory where it is. It must be dropped under the GIL.
#[derive(Debug)]
#[expect(dead_code, reason = "they are only dropped")]
enum Hold {
    Buffer(buffer::Export),
    Capsule(Py<PyAny>),
}

/// The holds on one call's arrays, which must outlive every use of its [`Array`]s.
///
/// Other threads get it only as a `Py<Holds>`, which PyO3 drops under the GIL.
#[pyclass(module = "rankwise._native")]
#[derive(Debug, Default)]
pub(super) struct Holds(Vec<Hold>);

impl Holds {
    /// Takes the argument that messages call `name`.
    #[inline]
    pub(super) fn take(
        &mut self,
        object: &Bound<'_, PyAny>,
        name: &str,
        access: Access,
    ) -> PyResult<Array> {
        let Exported { hold, layout, unwritable } = export(object, name)?;
        self.0.push(hold);
        let repeats = || layout.repeats().then_some("has several elements in one place");
        if access == Access::Write
            && let Some(obstacle) = unwritable.or_else(repeats)
        {
            return Err(refusal(format_args!("{name} would be written, but {obstacle}")));
        }
        // SAFETY: the hold keeps these elements in place. The array is passed mutably only if it is
        // writable, and `separate` keeps a call's arrays apart. That nobody else uses an array
        // until its operation has ended is the caller's part, as in any library that frees the GIL.
        let memory = unsafe { RawBuffer::new(layout.start, layout.len, layout.element.dtype) };
        let mut array = Array { memory, layout, access, copy: None };
        if !array.layout.is_plain() || access == Access::ReadAsMut && unwritable.is_some() {
            array.stage()?;
        }
        Ok(array)
    }

    /// Takes an array that is written as a slice of `f32`.
    pub(super) fn take_floats(&mut self, object: &Bound<'_, PyAny>, name: &str) -> PyResult<Array> {
        let mut array = self.take(object, name, Access::Write)?;
        if array.dtype() != DType::F32 {
            let found = array.dtype().long_name();
            return Err(refusal(format_args!("{name} must have float32, not {found}")));
        }
        if !array.layout.start.cast::<f32>().is_aligned() {
            array.stage()?;
        }
        Ok(array)
    }

    /// Takes each array of a list.
    pub(super) fn take_all(
        &mut self,
        list: &Bound<'_, PyAny>,
        name: &str,
        access: Access,
    ) -> PyResult<Vec<Array>> {
        let Ok(len) = list.len() else {
            let found = type_name(list);
            return Err(refusal(format_args!("{name} must be a list of arrays, not {found}")));
        };
        let name = format!("one of the {name}");
        list.try_iter()?.take(len).map(|array| self.take(&array?, &name, access)).collect()
    }

    /// Lets go of the arrays, once their operation has ended.
    pub(super) fn release(holds: &Bound<'_, Self>) {
        // Taken out first, since letting go may run any code.
        drop(holds.try_borrow_mut().map(|mut holds| std::mem::take(&mut holds.0)));
    }
}

#[inline]
fn export(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Exported<Hold>> {
    if is_masked(object)? {
        return Err(refusal(format_args!(
            "{name} is a masked array, and its mask would be ignored; pass its .filled() or .data"
        )));
    }
    let exported = match buffer::export(object) {
        Ok(exported) => return Ok(exported.map(Hold::Buffer)),
        Err(Some(Unusable::Withheld(_)) | None)
            if object.hasattr(intern!(object.py(), "__dlpack__"))? =>
        {
            dlpack::export(object).map(|exported| exported.map(Hold::Capsule))
        }
        Err(Some(unusable)) => Err(unusable),
        Err(None) => Err(Unusable::Because(format!(
            "is of type {}, which has neither the buffer protocol nor DLPack; \
             pass an array, or use an operation on objects",
            type_name(object)
        ))),
    };
    exported.map_err(|unusable| unusable.explain(object, name))
}

#[inline]
fn is_masked(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    // Masked arrays are of classes written in Python, so NumPy's own are spared the look-up.
    // SAFETY: the GIL is held, and an object keeps its type alive.
    let flags = unsafe { ffi::PyType_GetFlags(object.get_type_ptr()) };
    Ok(flags & ffi::Py_TPFLAGS_HEAPTYPE != 0
        && object.hasattr(intern!(object.py(), "filled"))?
        && object.hasattr("mask")?)
}

/// An array, or the copy that stands in for it.
#[derive(Debug)]
pub(super) struct Array {
    /// Unused if there is a copy.
    memory: RawBuffer,
    layout: Layout,
    access: Access,
    copy: Option<HostBuffer>,
}

impl Array {
    /// Stands in for an array that only the root has.
    pub(super) fn absent() -> Self {
        let layout = Layout::empty(Element::native(DType::U8));
        // SAFETY: it is empty.
        let memory = unsafe { RawBuffer::new(layout.start, 0, DType::U8) };
        Self { memory, layout, access: Access::ReadAsMut, copy: None }
    }

    pub(super) fn dtype(&self) -> DType {
        self.layout.element.dtype
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.layout.len * self.dtype().size()
    }

    #[inline]
    pub(super) fn is_staged(&self) -> bool {
        self.copy.is_some()
    }

    #[cold]
    fn stage(&mut self) -> PyResult<()> {
        if self.copy.is_none() {
            let copy = HostBuffer::zeroed(self.dtype(), self.layout.len);
            self.copy = Some(copy.map_err(|error| PyMemoryError::new_err(error.to_string()))?);
        }
        Ok(())
    }

    /// The addresses that an operation itself would touch.
    #[inline]
    fn span(&self) -> Option<Range<usize>> {
        let start = self.layout.start.addr();
        (!self.is_staged() && self.bytes() > 0).then(|| start..start + self.bytes())
    }

    /// Whether an operation would touch the same memory through both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let spans = self.span().zip(other.span());
        spans.is_some_and(|(ours, theirs)| ours.start < theirs.end && theirs.start < ours.end)
    }

    /// Fills the copy, if there is one.
    pub(super) fn copy_in(&mut self) {
        if let Some(copy) = &mut self.copy {
            // SAFETY: the hold keeps the elements in place, and the copy has room for them.
            copy.view_mut().write(|copy| unsafe { self.layout.pack(copy) });
        }
    }

    /// Gives an output the first `len` elements of its copy, if there is one, and frees that.
    pub(super) fn copy_out(&mut self, len: usize) {
        let Some(copy) = self.copy.take() else { return };
        if self.access == Access::Write {
            let bytes = len.saturating_mul(self.dtype().size()).min(self.bytes());
            // SAFETY: the hold keeps the elements in place, and `take` has found them writable.
            unsafe { self.layout.unpack(&copy.view().bytes()[..bytes]) };
        }
        *self = Self::absent();
    }

    /// A second handle of the memory that an operation uses.
    ///
    /// # Safety
    /// This array must be neither used nor dropped until the handle's last use.
    pub(super) unsafe fn alias(&mut self) -> RawBuffer {
        let copy = self.copy.as_mut().map(|copy| copy.view_mut().write(<[u8]>::as_mut_ptr));
        let start = copy.unwrap_or(self.layout.start);
        // SAFETY: as in `take`, and the caller's promise.
        unsafe { RawBuffer::new(start, self.layout.len, self.dtype()) }
    }
}

impl Buffer for Array {
    type Element = Dynamic;

    #[inline]
    fn view(&self) -> View<'_> {
        self.copy.as_ref().map_or_else(|| self.memory.view(), HostBuffer::view)
    }
}

impl BufferMut for Array {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        self.copy.as_mut().map_or_else(|| self.memory.view_mut(), HostBuffer::view_mut)
    }
}

/// Puts a copy in the place of every array that overlaps one of the `outputs`.
#[inline]
pub(super) fn separate(inputs: &mut [Array], outputs: &mut [Array]) -> PyResult<()> {
    let (one, many);
    let taken: &[Range<usize>] = if let [output] = outputs {
        one = output.span();
        one.as_slice()
    } else {
        many = separate_outputs(outputs)?;
        &many
    };
    for input in inputs {
        let Some(span) = input.span() else { continue };
        let next = taken.get(taken.partition_point(|it| it.end <= span.start));
        if next.is_some_and(|it| it.start < span.end) {
            input.stage()?;
        }
    }
    Ok(())
}

/// Returns the spans of those that need no copy, in order.
fn separate_outputs(outputs: &mut [Array]) -> PyResult<Vec<Range<usize>>> {
    let mut spans: Vec<_> = outputs.iter_mut().filter_map(|it| Some((it.span()?, it))).collect();
    spans.sort_by_key(|(span, _)| span.start);
    let mut taken = Vec::<Range<usize>>::with_capacity(spans.len());
    for (span, output) in spans {
        match taken.last() {
            Some(last) if span.start < last.end => output.stage()?,
            _ => taken.push(span),
        }
    }
    Ok(taken)
}
