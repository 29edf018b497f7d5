//! The native half of `python/rankwise/_watch`, whose hooks report to a probe.

mod elements;
mod errors;
mod probe;
mod replicas;

use pyo3::prelude::*;
use rankwise_settings::debugger::SERVER;
use rankwise_watch::Watch;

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
