//! Waiting without the GIL, in such a way that Python's signal handlers still run.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;

use crate::DistBackendError;

/// Tells one group from another.
pub(crate) type GroupId = u64;

thread_local! {
    /// The group that this thread is in a call of. The groups' own threads never have one.
    static INSIDE: Cell<Option<GroupId>> = const { Cell::new(None) };
    /// What a signal handler raised during that call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs pending signal handlers, and says whether one has raised.
pub(crate) fn is_interrupted() -> bool {
    if INSIDE.get().is_none() {
        return false;
    }
    if RAISED.with_borrow(Option::is_none) {
        let raised = Python::try_attach(|py| py.check_signals().err());
        RAISED.set(raised.flatten());
    }
    RAISED.with_borrow(Option::is_some)
}

/// Whether this is a signal handler that has interrupted a call of `group`.
pub(crate) fn is_reentering(group: GroupId) -> bool {
    INSIDE.get() == Some(group)
}

/// Restores the outer call's state, also in a panic.
struct Outer(Option<GroupId>);

impl Drop for Outer {
    fn drop(&mut self) {
        INSIDE.set(self.0);
    }
}

/// Runs a call of `group` without the GIL. A signal handler's exception replaces its result.
pub(crate) fn detach<T: Send>(
    py: Python<'_>,
    group: GroupId,
    call: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    if is_reentering(group) {
        // The interrupted call may hold the group's lock.
        let message = "a signal handler cannot use the group whose call it has interrupted";
        return Err(DistBackendError::new_err(message));
    }
    let _outer = Outer(INSIDE.replace(Some(group)));
    let result = py.detach(call);
    RAISED.take().map_or(Ok(result), Err)
}
