//! The native half of `python/rankwise/_watch`, whose hooks report to a probe.

mod elements;
mod probe;
mod replicas;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use rankwise_settings::debugger::SERVER;
use rankwise_watch::{Error, Finding, Watch};

use crate::arrays::{class, refusal};
use crate::group::note_failure_shown;

pyo3::import_exception!(rankwise._errors, WatchError);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<probe::Probe>()?;
    module.add_class::<replicas::Replicas>()?;
    module.add_function(wrap_pyfunction!(watches_drift, module)?)?;
    module.add_function(wrap_pyfunction!(elements::are_finite, module)?)?;
    module.add_function(wrap_pyfunction!(elements::grade, module)?)?;
    module.add_function(wrap_pyfunction!(set_loss_scale, module)?)?;
    module.add_function(wrap_pyfunction!(is_watched, module)?)
}

/// Whether a variable needs the modules' hooks, if only to raise that it can't be understood.
#[pyfunction]
fn is_watched() -> bool {
    let has_watch = Watch::from_env().map_or(true, |watch| watch.probe().is_active());
    SERVER.read().unless_off().text().is_some() || has_watch
}

#[pyfunction]
fn watches_drift() -> bool {
    Watch::from_env().is_ok_and(|watch| watch.replicas().is_active())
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
