//! Passes a group between Python and C++, neither of which can hold the other's handle.

use std::cell::Cell;
use std::sync::Arc;

use pyo3::prelude::*;
use rankwise_collectives::ProcessGroup;

use crate::arrays::PyGroup;

thread_local! {
    static IN_TRANSIT: Cell<Option<Arc<ProcessGroup>>> = const { Cell::new(None) };
}

pub(super) fn put(group: Arc<ProcessGroup>) {
    IN_TRANSIT.set(Some(group));
}

pub(super) fn take() -> Option<Arc<ProcessGroup>> {
    IN_TRANSIT.take()
}

/// Leaves a group, or none, for this thread's next `torch.ops.rankwise.follow`.
#[pyfunction]
pub(super) fn offer_group(group: Option<&Bound<'_, PyGroup>>) {
    IN_TRANSIT.set(group.map(PyGroup::shared));
}

/// The group that this thread's last `torch.ops.rankwise.hand_over` has left.
#[pyfunction]
pub(super) fn collect_group(py: Python<'_>) -> PyResult<Option<Py<PyGroup>>> {
    take().map(|group| PyGroup::borrowed(py, group)).transpose()
}

/// Whether this process was started to join a job that is running already.
#[pyfunction]
pub(super) fn is_newcomer() -> bool {
    rankwise_settings::elastic::JOIN.read().text().is_some()
}
