//! The probe of a PyTorch job.

use std::sync::Mutex;

use pyo3::prelude::*;
use rankwise_debugger::{Debugger, Error, Options};
use rankwise_settings::debugger::SERVER;
use rankwise_watch::{Operation, Phase};

use super::elements::Elements;
use super::errors::exception;
use crate::arrays::{PyGroup, refusal};
use crate::exit;
use crate::signals::{self, GroupId};
use crate::sync::lock;

const PHASES: [Phase; 10] = [
    Phase::Input,
    Phase::Buffer,
    Phase::Parameter,
    Phase::Intermediate,
    Phase::Forward,
    Phase::Loss,
    Phase::Backward,
    Phase::Gradient,
    Phase::Reduction,
    Phase::Update,
];

/// An [`Operation`]'s name, owner, kind, phase, file and line, place, flags and loss scale.
#[derive(FromPyObject)]
struct Description(String, String, String, String, (String, u32), u64, Flags, Option<f64>);

/// Its `is_mask`, `passes_missing` and `is_by_product`.
type Flags = (bool, bool, bool);

/// It does what the variables ask for.
#[pyclass(module = "rankwise._native", frozen)]
#[derive(Debug)]
pub(super) struct Probe(Mutex<rankwise_debugger::Probe>, GroupId);

impl Probe {
    /// Without the GIL, since a debugger may have the job paused, and a finding waits for the others.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut rankwise_debugger::Probe) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        signals::detach(py, self.1, || call(&mut lock(&self.0)))?
            .map_err(|error| exception(py, &error))
    }
}

#[pymethods]
impl Probe {
    #[new]
    fn new(py: Python<'_>, group: Option<&Bound<'_, PyGroup>>) -> PyResult<Self> {
        let debugger = Options::from_env().and_then(|mut options| {
            options.interrupt = Some(signals::is_interrupted);
            Debugger::new(options)
        });
        let debugger = debugger.map_err(|error| exception(py, &error))?;
        exit::close_last(debugger.clone());
        let group = group.map(PyGroup::shared);
        Ok(Self(
            Mutex::new(group.as_deref().into_iter().fold(debugger, Debugger::group).probe()),
            GroupId::new(),
        ))
    }

    #[getter]
    fn is_active(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, |probe| Ok(probe.is_active()))
    }

    #[getter]
    fn wants_finite(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, |probe| Ok(probe.wants_finite()))
    }

    #[getter]
    fn can_pause(&self) -> bool {
        SERVER.read().unless_off().text().is_some()
    }

    fn set_group(&self, py: Python<'_>, group: &Bound<'_, PyGroup>) -> PyResult<()> {
        let group = PyGroup::shared(group);
        self.with(py, |probe| {
            probe.set_group(&group);
            Ok(())
        })
    }

    fn set_step(&self, py: Python<'_>, step: u64) {
        py.detach(|| lock(&self.0).set_step(step));
    }

    fn report(
        &self,
        py: Python<'_>,
        operation: Description,
        tensor: Elements,
        reads: Vec<(String, Option<Elements>)>,
    ) -> PyResult<()> {
        let Description(name, owner, kind, phase, (file, line), place, flags, scale) = &operation;
        let known = PHASES.into_iter().find(|it| it.to_string() == *phase);
        let phase = known.ok_or_else(|| refusal(format_args!("there is no phase {phase:?}")))?;
        let reads = reads
            .iter()
            .map(|(name, it)| Ok((&**name, it.as_ref().map(Elements::tensor).transpose()?)));
        let (reads, tensor) = (reads.collect::<PyResult<Vec<_>>>()?, tensor.tensor()?);
        let mut operation = Operation::new(name, kind, phase, (file, *line));
        (operation.owner, operation.place, operation.reads) = (owner, *place, &reads);
        (operation.is_mask, operation.passes_missing, operation.is_by_product) = *flags;
        operation.loss_scale = *scale;
        self.with(py, |probe| probe.report_operation(&operation, tensor))
    }

    fn end_step(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |probe| probe.end_step())
    }
}
