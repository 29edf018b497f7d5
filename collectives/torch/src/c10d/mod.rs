//! What the C++ backend for PyTorch calls. It converts tensors, and the rest happens here.

mod backend;
mod callbacks;
mod error;
mod gloo;
mod handover;
mod interface;
mod library;
mod numbering;
mod part;
mod pending;
mod serials;
mod step;
mod store;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("C_INTERFACE", std::ptr::from_ref(&interface::API).expose_provenance())?;
    module.add_function(wrap_pyfunction!(error::error_fields, module)?)?;
    module.add_function(wrap_pyfunction!(error::raise_interruption, module)?)?;
    module.add_function(wrap_pyfunction!(handover::collect_group, module)?)?;
    module.add_function(wrap_pyfunction!(handover::is_newcomer, module)?)?;
    module.add_function(wrap_pyfunction!(handover::offer_group, module)?)?;
    module.add_function(wrap_pyfunction!(library::compile_and_load, module)?)
}
