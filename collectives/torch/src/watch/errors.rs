//! A watch's errors as Python's exceptions.

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use rankwise_watch::{Error, Finding};

use crate::arrays::{class, refusal};
use crate::group::note_failure_shown;

pyo3::import_exception!(rankwise._errors, WatchError);

pub(super) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    match error {
        Error::Variable { .. } => refusal(error),
        Error::Found(finding) => {
            note_failure_shown();
            let exception = WatchError::new_err(error.to_string());
            describe(exception.value(py), finding).err().unwrap_or(exception)
        }
        // A script that catches its errors and goes on must end too.
        Error::Ended => PySystemExit::new_err(format!("rankwise: {error}")),
        _ => class::Error::new_err(error.to_string()),
    }
}

fn describe(exception: &Bound<'_, PyAny>, finding: &Finding) -> PyResult<()> {
    exception.setattr("ranks", [finding.rank])?;
    exception.setattr("rank", finding.rank)?;
    exception.setattr("host", Some(&finding.host).filter(|it| !it.is_empty()))?;
    exception.setattr("step", finding.step)?;
    exception.setattr("node", &finding.node)?;
    exception.setattr("kind", &finding.kind)?;
    exception.setattr("phase", finding.phase.map(|it| it.to_string()))?;
    exception.setattr("location", &finding.location)?;
    exception.setattr("folder", finding.folder.as_ref().map(|it| it.as_os_str()))
}
