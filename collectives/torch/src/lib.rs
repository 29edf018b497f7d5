//! The native half of the Python package `rankwise`.
//!
//! `python/rankwise/_native.pyi` describes it.
//!
//! The `c10d::Backend` is C++, in `python/rankwise/c10d`. Its `rankwise.h` is a table of C
//! functions, which is all that the two languages share. The C++ links no Python, so one library
//! serves every Python version. It can give an exception only its text, so Rust keeps the fields of
//! the latest errors, and the exception's constructor looks them up.
//!
//! DDP's buckets are lazy tensors, whose sums run in the gradients themselves (`bucket.hpp`).
//! Buckets in shared memory would shorten only the sum, which costs less than DDP's two copies, and
//! would show gradients to forked children.
//!
//! A watch wraps `Module.__call__`, since `torch.compile` traces hooks, and some modules leave
//! their fast path for them. A dispatch mode would see every operator, but changes what runs.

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
