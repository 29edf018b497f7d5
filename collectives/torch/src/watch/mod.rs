//! The native half of `python/rankwise/_watch`, whose hooks report to a probe.

mod elements;
mod probe;

use pyo3::prelude::*;
use rankwise_settings::debugger::{SERVER, WATCH};
use rankwise_watch::{Error, Finding};

use crate::arrays::{class, refusal};
use crate::group::note_failure_shown;

pyo3::import_exception!(rankwise._errors, WatchError);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<probe::Probe>()?;
    module.add_function(wrap_pyfunction!(elements::scan, module)?)?;
    module.add_function(wrap_pyfunction!(set_loss_scale, module)?)?;
    module.add_function(wrap_pyfunction!(is_watched, module)?)
}

/// Whether a variable asks for a watch or a debugger. Having read them, nobody warns of them.
#[pyfunction]
fn is_watched() -> bool {
    [WATCH, SERVER].map(|it| it.read().unless_off().text().is_some()).contains(&true)
}

#[pyfunction]
fn set_loss_scale(scale: Option<f64>) {
    rankwise_collectives::set_loss_scale(scale);
}

/// The exception for a watch's error.
pub(crate) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    match error {
        Error::Variable { .. } => refusal(error),
        Error::Found(finding) => {
            note_failure_shown();
            let exception = WatchError::new_err(error.to_string());
            describe(exception.value(py), finding).err().unwrap_or(exception)
        }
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
