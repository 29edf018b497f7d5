//! Waiting without the GIL, in such a way that Python's signal handlers still run.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;

/// Tells one group from another, from before it has formed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GroupId(u64);

impl GroupId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The same for all who borrow `group`.
    pub(crate) fn of<T>(group: &Arc<T>) -> Self {
        Self(Arc::as_ptr(group).addr() as u64 | 1 << 63)
    }
}

thread_local! {
    /// The group that this thread is in a call of.
    static INSIDE: Cell<Option<GroupId>> = const { Cell::new(None) };
    /// What a signal handler raised during that call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// Whether a signal handler may be running, and on top of which group's call.
    static INTERRUPTED: Cell<Option<GroupId>> = const { Cell::new(None) };
}

/// Why a call has no result of its own.
#[derive(Debug)]
pub(crate) enum Interruption {
    /// A signal handler raised this.
    Raised(PyErr),
    /// The caller is a signal handler, and the call that it interrupted may hold the group's lock.
    Reentered,
}

impl Interruption {
    pub(crate) const REENTERED: &str =
        "a signal handler cannot use the group whose call it has interrupted";
}

/// Runs pending signal handlers, and says whether one has raised.
pub(crate) fn is_interrupted() -> bool {
    let Some(group) = INSIDE.get() else { return false };
    // Only the main thread runs handlers, so the others have no need of the GIL.
    if RAISED.with_borrow(Option::is_none) && rustix::thread::gettid() == rustix::process::getpid()
    {
        let outer = INTERRUPTED.replace(Some(group));
        let raised = Python::try_attach(run_handlers);
        INTERRUPTED.set(outer);
        RAISED.set(raised.flatten());
    }
    RAISED.with_borrow(Option::is_some)
}

/// A handler may call the C++ backend, which releases the GIL behind PyO3's back. So PyO3 must not
/// know that this thread has it.
fn run_handlers(py: Python<'_>) -> Option<PyErr> {
    // SAFETY: Python is running, and the GIL is held for the one call that needs it.
    let status = py.detach(|| unsafe {
        let gil = ffi::PyGILState_Ensure();
        let status = ffi::PyErr_CheckSignals();
        ffi::PyGILState_Release(gil);
        status
    });
    (status != 0).then(|| PyErr::fetch(py))
}

/// Whether this is a signal handler that has interrupted a call of `group`.
pub(crate) fn is_reentering(group: GroupId) -> bool {
    INTERRUPTED.get() == Some(group)
}

/// Restores the outer call's state, also in a panic.
struct Outer(Option<GroupId>);

impl Drop for Outer {
    fn drop(&mut self) {
        INSIDE.set(self.0);
    }
}

/// Runs a call of `group`, whose waits run signal handlers.
#[inline]
pub(crate) fn interruptible<T>(
    group: GroupId,
    call: impl FnOnce() -> T,
) -> Result<T, Interruption> {
    if is_reentering(group) {
        return Err(Interruption::Reentered);
    }
    let outer = Outer(INSIDE.replace(Some(group)));
    let result = call();
    // A task's calls are part of the wait that runs it, which must get the exception.
    let raised = if outer.0 == Some(group) { None } else { RAISED.take() };
    raised.map_or(Ok(result), |raised| Err(Interruption::Raised(raised)))
}

/// [`interruptible`] without the GIL. A signal handler's exception replaces the result.
#[inline]
pub(crate) fn detach<T: Send>(
    py: Python<'_>,
    group: GroupId,
    call: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    py.detach(|| interruptible(group, call)).map_err(|interruption| match interruption {
        Interruption::Raised(raised) => raised,
        Interruption::Reentered => PyRuntimeError::new_err(Interruption::REENTERED),
    })
}
