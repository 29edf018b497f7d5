//! Python's buffer protocol.
//!
//! The stable ABI lists it from Python 3.11 on, so PyO3 hides it. Python 3.10 exports the same
//! functions with the same structure, and will not change any more.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use rankwise_devices::DType;
use rankwise_devices::DTypeClass::{Bool, Complex, Float, Signed, Unsigned};

use super::layout::{Element, Exported, Layout, values};
use super::unusable::Unusable;

/// `PyBUF_STRIDES` and `PyBUF_FORMAT`.
const WITH_STRIDES: c_int = 0x18;
const WITH_FORMAT: c_int = 0x04;

/// `Py_buffer`.
#[repr(C)]
struct Description {
    start: *mut u8,
    owner: *mut PyObject,
    bytes: isize,
    item_size: isize,
    is_read_only: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut Description, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut Description);
}

/// While it lasts, the array can be neither freed nor resized. The description may point into itself.
#[derive(Debug)]
pub(super) struct Export(NonNull<Description>);

// SAFETY: nothing changes the description, and `Holds` has it dropped under the GIL.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    #[inline]
    fn new(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let view = NonNull::from(Box::leak(Box::new(MaybeUninit::<Description>::zeroed())));
        // SAFETY: the GIL is held, and there is room for a description.
        if unsafe { PyObject_GetBuffer(object.as_ptr(), view.as_ptr().cast(), flags) } == 0 {
            return Ok(Self(view.cast()));
        }
        // SAFETY: it is the box from above, which Python has not kept.
        drop(unsafe { Box::from_raw(view.as_ptr()) });
        Err(PyErr::fetch(object.py()))
    }

    #[inline]
    fn description(&self) -> &Description {
        // SAFETY: Python has filled it, and it lasts as long as `self`.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn element(&self) -> Result<Element, Unusable> {
        let view = self.description();
        let format = if view.format.is_null() { c"B".as_ptr() } else { view.format };
        // SAFETY: a format is a C string that lasts as long as the export.
        let format = unsafe { CStr::from_ptr(format) };
        parse(format.to_bytes(), view.item_size as usize)
            .ok_or_else(|| Unusable::Elements(format!("{format:?}")))
    }

    #[inline]
    fn finish(self, element: Element) -> Result<Exported<Export>, Unusable> {
        let view = self.description();
        let (dimensions, flat) = (view.dimensions as usize, [view.bytes / element.size() as isize]);
        // SAFETY: each is null or has a value for each dimension, as long as the export lasts.
        let [shape, strides] =
            [view.shape, view.strides].map(|it| unsafe { values(it, dimensions) });
        let layout =
            Layout::new(view.start, element, shape.unwrap_or(&flat), shape.and(strides), 1)?;
        let unwritable = (view.is_read_only != 0).then_some("is read-only");
        Ok(Exported { hold: self, layout, unwritable })
    }
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the GIL is held, and this is the box that `new` had filled.
        unsafe {
            PyBuffer_Release(self.0.as_ptr());
            drop(Box::from_raw(self.0.as_ptr()));
        }
    }
}

/// The error is `None` if the object doesn't have the protocol.
#[inline]
pub(super) fn export(object: &Bound<'_, PyAny>) -> Result<Exported<Export>, Option<Unusable>> {
    // SAFETY: the GIL is held.
    if unsafe { PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Err(None);
    }
    match Export::new(object, WITH_STRIDES | WITH_FORMAT) {
        Ok(export) => Ok(export.element().and_then(|element| export.finish(element))?),
        Err(error) => Ok(export_by_name(object).ok_or(Unusable::Withheld(error))??),
    }
}

/// NumPy has no format for the dtypes of `ml_dtypes`, but exports the memory if none is asked for.
fn export_by_name(object: &Bound<'_, PyAny>) -> Option<Result<Exported<Export>, Unusable>> {
    let theirs = object.getattr("dtype").ok()?;
    let name = theirs.getattr("type").ok()?.getattr("__name__").ok()?;
    let dtype = *DType::ALL.iter().find(|it| name.eq(it.long_name()).unwrap_or(false))?;
    let is_swapped = !theirs.getattr("isnative").ok()?.is_truthy().ok()?;
    let export = Export::new(object, WITH_STRIDES).ok()?;
    let element = Element { dtype, is_swapped };
    (export.description().item_size as usize == dtype.size()).then(|| export.finish(element))
}

/// Reads a format of the module `struct`.
#[inline]
fn parse(format: &[u8], size: usize) -> Option<Element> {
    let (is_swapped, code) = match format {
        [b'@' | b'=' | b'^', code @ ..] => (false, code),
        [b'<', code @ ..] => (cfg!(target_endian = "big"), code),
        [b'>' | b'!', code @ ..] => (cfg!(target_endian = "little"), code),
        code => (false, code),
    };
    let class = match code {
        [b'e' | b'f' | b'd'] => Float,
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Signed,
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Unsigned,
        [b'?'] => Bool,
        [b'Z', b'f' | b'd'] | [b'F' | b'D'] => Complex,
        _ => return None,
    };
    Some(Element { dtype: DType::of(class, size)?, is_swapped })
}
