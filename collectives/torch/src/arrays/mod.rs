//! `rankwise.ProcessGroup`: the group's operations on arrays and objects.
//!
//! A call's arguments become a [`Job`](job::Job), which then runs without the GIL, at once or in
//! the group's queue. `python/rankwise/_arrays.pyi` describes the classes.

mod arguments;
mod collectives;
mod compressed;
mod errors;
mod job;
mod memory;
mod messages;
mod methods;
mod objects;
mod operations;
mod process_group;
mod shared;
mod signature;
mod update;
mod work;

use pyo3::prelude::*;

pub(crate) use self::arguments::{Argument, Op};
pub(crate) use self::errors::{class, exception, refusal};
pub(crate) use self::process_group::{PyGroup, join};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<arguments::ScaledSum>()?;
    module.add_class::<messages::Received>()?;
    module.add_class::<PyGroup>()?;
    module.add_function(wrap_pyfunction!(compressed::compression_name, module)?)?;
    module.add_function(wrap_pyfunction!(compressed::spans_hosts, module)?)?;
    module.add_class::<work::PyWork>()
}
