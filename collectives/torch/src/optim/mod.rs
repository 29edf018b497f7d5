//! The native half of `python/rankwise/optim`, which passes tensors by their addresses.

mod checksum;
mod cores;
mod element;
mod mean;
mod memory;
mod parameter;
mod rule;
mod step;

use std::sync::Arc;

use pyo3::prelude::*;
use rankwise_collectives::{Error, ProcessGroup};
use rankwise_transport::launch::Launch;

pub(crate) use self::cores::share;
use crate::arrays::PyGroup;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<memory::HostMemory>()?;
    module.add_class::<step::Updater>()?;
    module.add_function(wrap_pyfunction!(are_same, module)?)?;
    module.add_function(wrap_pyfunction!(checksum::checksums, module)?)?;
    module.add_function(wrap_pyfunction!(mean::write_mean, module)?)?;
    module.add_function(wrap_pyfunction!(gather_if_different, module)?)?;
    module.add_function(wrap_pyfunction!(launched_ranks, module)?)
}

#[pyfunction]
fn are_same(one: &Bound<'_, PyGroup>, other: &Bound<'_, PyGroup>) -> bool {
    Arc::ptr_eq(&PyGroup::shared(one), &PyGroup::shared(other))
}

/// How many ranks the launcher has started, or 1 without one.
#[pyfunction]
fn launched_ranks() -> usize {
    Launch::detect().ok().flatten().map_or(1, |launch| launch.size)
}

/// Every rank's `text`, or nothing if all have the same. Errors call it `purpose`.
#[pyfunction]
fn gather_if_different(
    group: &Bound<'_, PyGroup>,
    purpose: &str,
    text: &str,
) -> PyResult<Vec<String>> {
    let gather = |group: &ProcessGroup| -> Result<_, Error> {
        let (ours, mut all) = (checksum::of(text.as_bytes(), 0), vec![0; group.size()]);
        group.all_gather(&[ours][..], &mut all)?;
        if all.iter().all(|&it| it == ours) {
            Ok(Vec::new())
        } else {
            group.all_gather_string(text)
        }
    };
    PyGroup::call(group, |group| group.on_behalf_of(purpose, || gather(group)))
}
