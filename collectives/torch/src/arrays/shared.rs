//! Shared buffers, as NumPy arrays.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rankwise_collectives::SharedBuffer;

use super::operations::Operations;

/// The base of such an array, which stays mapped for as long as Python refers to it.
#[pyclass(frozen, module = "rankwise._native")]
#[derive(Debug)]
struct SharedMemory {
    address: usize,
    bytes: usize,
    _buffer: SharedBuffer<u8>,
}

#[pymethods]
impl SharedMemory {
    #[getter(__array_interface__)]
    fn array_interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (interface, is_read_only) = (PyDict::new(py), false);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.bytes,))?;
        interface.set_item("data", (self.address, is_read_only))?;
        Ok(interface)
    }
}

impl Operations {
    pub(super) fn share<'py>(
        &self,
        shape: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = shape.py();
        let plan = py.import("rankwise._numpy").and_then(|numpy| {
            numpy.call_method1("plan_shared", (shape, dtype))?.extract::<(usize, Bound<PyAny>)>()
        });
        let (bytes, wrap) = self.admit(py, plan)?;
        let mut buffer = self.call(py, |group| group.shared_buffer::<u8>(bytes))?;
        let address = buffer.as_mut_ptr().expose_provenance();
        wrap.call1((SharedMemory { address, bytes, _buffer: buffer },))
    }
}
