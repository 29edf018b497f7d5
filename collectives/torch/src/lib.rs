//! The native half of the Python package `rankwise`.
//!
//! `python/rankwise/_native.pyi` describes it.

mod arrays;
mod c10d;
mod elastic;
mod evidence;
mod exit;
mod group;
mod openmp;
mod optim;
mod signals;
mod stack;
mod steps;
mod sync;
mod unseen;
mod watch;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    arrays::register(module)?;
    c10d::register(module)?;
    elastic::register(module)?;
    optim::register(module)?;
    watch::register(module)?;
    stack::register(module)?;
    steps::register(module)?;
    exit::register(module)
}
