//! DLPack, for arrays in host memory.
//!
//! The capsule is kept and not consumed, so its own destructor lets go of the array.

use std::ffi::c_void;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use rankwise_devices::DType;
use rankwise_devices::DTypeClass::{BFloat, Bool, Complex, E4M3, E5M2, Float, Signed, Unsigned};

use super::layout::{Element, Exported, Layout, values};
use super::unusable::Unusable;

/// The CPU's memory, and what CUDA and ROCm have pinned of it.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

// Shapes and strides are read as `isize`.
const _: () = assert!(size_of::<isize>() == size_of::<i64>());

/// `DLTensor`, with which a capsule without a version starts.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const isize,
    strides: *const isize,
    byte_offset: usize,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

impl Tensor {
    fn element(&self) -> Option<Element> {
        let class = match (self.code, self.bits, self.lanes) {
            (0, _, 1) => Signed,
            (1, _, 1) => Unsigned,
            (2, _, 1) => Float,
            (4, _, 1) => BFloat,
            (5, _, 1) => Complex,
            (6, _, 1) => Bool,
            (10, _, 1) => E4M3,
            (12, _, 1) => E5M2,
            _ => return None,
        };
        let dtype = DType::of(class, usize::from(self.bits / 8));
        dtype.filter(|_| self.bits.is_multiple_of(8)).map(Element::native)
    }

    fn layout(&self) -> Result<Layout, Unusable> {
        if !HOST_DEVICES.contains(&self.device_type) {
            let reason = "is not in host memory; copy it there, or use the PyTorch backend";
            return Err(Unusable::Because(reason.into()));
        }
        let Self { code, bits, lanes, .. } = self;
        let unknown =
            || Unusable::Elements(format!("{lanes} x {bits} bits of DLPack's code {code}"));
        let element = self.element().ok_or_else(unknown)?;
        let dimensions = usize::try_from(self.dimensions).unwrap_or(0);
        // SAFETY: each is null or has a value for each dimension, as long as the tensor lasts.
        let [shape, strides] =
            [self.shape, self.strides].map(|it| unsafe { values(it, dimensions) });
        let start = self.data.wrapping_add(self.byte_offset);
        Layout::new(start, element, shape.unwrap_or_default(), strides, element.size())
    }
}

fn ask<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let py = object.py();
    // PyTorch negates such a view only when it reads it, and exports it all the same.
    if object.call_method0(intern!(py, "is_neg")).and_then(|it| it.is_truthy()).unwrap_or(false) {
        return Err(PyTypeError::new_err("it is a negated view; use resolve_neg()"));
    }
    let version = [(intern!(py, "max_version"), (1, 0))].into_py_dict(py)?;
    let capsule = match object.call_method(intern!(py, "__dlpack__"), (), Some(&version)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0("__dlpack__"),
        capsule => capsule,
    };
    Ok(capsule?.cast_into()?)
}

pub(super) fn export(object: &Bound<'_, PyAny>) -> Result<Exported<Py<PyAny>>, Unusable> {
    let capsule = ask(object).map_err(Unusable::Withheld)?;
    let (layout, unwritable) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(pointer) => {
            // SAFETY: a capsule of this name holds such a structure, and every version starts so.
            let major = unsafe { pointer.cast::<u32>().read() };
            if major != 1 {
                return Err(Unusable::Because(format!("has version {major} of DLPack, not 1")));
            }
            // SAFETY: that is this version's structure, which lasts as long as the capsule.
            let Versioned { flags, tensor, .. } = unsafe { pointer.cast().as_ref() };
            let read_only = (flags & READ_ONLY != 0).then_some("is read-only");
            let copied = (flags & IS_COPY != 0).then_some("exports only a copy of itself");
            (tensor.layout()?, read_only.or(copied))
        }
        Err(_) => {
            let pointer = capsule.pointer_checked(Some(c"dltensor")).map_err(Unusable::Withheld)?;
            // SAFETY: a capsule of this name starts with a tensor, which lasts as long as it does.
            let tensor: &Tensor = unsafe { pointer.cast().as_ref() };
            // JAX's immutable arrays come this way.
            (tensor.layout()?, Some("counts as read-only, as its DLPack is older than 1.0"))
        }
    };
    Ok(Exported { hold: capsule.into_any().unbind(), layout, unwritable })
}
