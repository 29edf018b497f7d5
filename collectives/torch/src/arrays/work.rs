//! `rankwise.Work`: an operation under way.

use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use pyo3::exceptions::{PyBaseException, PyTimeoutError};
use pyo3::prelude::*;
use pyo3::sync::OnceLockExt;
use pyo3::types::PyType;
use pyo3::{PyTraverseError, PyVisit};

use super::arguments::Argument;
use super::operations::Operations;

type Outcome = Result<Py<PyAny>, Py<PyBaseException>>;

pub(super) trait Started: Send + Sync + 'static {
    fn is_completed(&self) -> bool;

    /// Runs without the GIL, and says whether the operation has ended.
    fn wait(&self, limit: Option<Duration>) -> bool;

    /// Lets go of the arrays, and gives the outcome. It is called once, after the end.
    fn conclude(&self, py: Python<'_>) -> PyResult<Py<PyAny>>;
}

/// An operation under way. It advances whether or not anyone waits, also if this is dropped.
#[pyclass(frozen, name = "Work", module = "rankwise")]
pub(super) struct PyWork {
    started: Box<dyn Started>,
    outcome: OnceLock<Outcome>,
    group: Py<Operations>,
}

impl PyWork {
    pub(super) fn new(group: &Bound<'_, Operations>, started: impl Started) -> Self {
        let (started, group) = (Box::new(started), group.clone().unbind());
        Self { started, outcome: OnceLock::new(), group }
    }

    fn outcome(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let conclude = || self.started.conclude(py).map_err(|error| error.into_value(py));
        match self.outcome.get_or_init_py_attached(py, conclude) {
            Ok(result) => Ok(result.clone_ref(py)),
            Err(error) => Err(PyErr::from_value(error.bind(py).clone().into_any())),
        }
    }
}

#[pymethods]
impl PyWork {
    /// Waits for the operation, and returns its result or raises its error.
    ///
    /// If `timeout` passes first, this raises `TimeoutError`, and the operation goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Argument<Duration>>) -> PyResult<Py<PyAny>> {
        let limit = timeout.map(|timeout| timeout.get("timeout")).transpose()?;
        if !self.group.get().detach(py, || self.started.wait(limit))? {
            return Err(PyTimeoutError::new_err("the operation is still under way"));
        }
        self.outcome(py)
    }

    /// Whether the operation has ended, well or badly, so that `wait` will not block.
    fn is_completed(&self) -> bool {
        self.started.is_completed()
    }

    /// The exception that `wait` would raise, if the operation has ended with one.
    fn error(&self, py: Python<'_>) -> Option<PyErr> {
        self.started.is_completed().then(|| self.outcome(py))?.err()
    }

    /// An exception leads through its traceback to the frame that holds this.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match self.outcome.get() {
            Some(Ok(result)) => visit.call(result),
            Some(Err(error)) => visit.call(error),
            None => Ok(()),
        }
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        class.py().import("types")?.call_method1("GenericAlias", (class, item))
    }

    fn __repr__(&self) -> &'static str {
        if self.is_completed() {
            "<rankwise.Work, completed>"
        } else {
            "<rankwise.Work, under way>"
        }
    }
}

impl fmt::Debug for PyWork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.__repr__())
    }
}
