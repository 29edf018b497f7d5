//! Watching code that has no graph.

use std::collections::HashMap;
use std::fmt;
use std::panic::Location;

use rankwise_collectives::ProcessGroup;
use rankwise_devices::DTypeClass::{BFloat, Bool, Float, Signed, Unsigned};
use rankwise_devices::{Element, TensorRef};

use crate::drift;
use crate::error::Error;
use crate::inspector::{Inspector, Report};
use crate::membership::Membership;
use crate::operation::Operation;
use crate::reports::ReportWatch;
use crate::stop::Stopper;
use crate::trail::Trail;

/// Names that count the steps would otherwise take ever more memory.
const MAX_NAMES: usize = 1 << 16;

/// Takes named tensors from a training loop, and treats each as a node's output.
///
/// With nothing to watch for, its calls do nothing. All ranks should report the same names in the
/// same order, and a gradient before it is all-reduced.
///
/// ```
/// let mut probe = rankwise_watch::Probe::from_env(None)?;
/// for _ in 0..3 {
///     let logits = [0.5f32; 6];
///     probe.report_slice("head/logits", &logits, &[2, 3])?;
///     probe.end_step()?;
/// }
/// # Ok::<(), rankwise_watch::Error>(())
/// ```
///
/// A plain [`report`](Self::report) doesn't say what its tensor was made from. So a NaN is blamed
/// on the first infinity since the last step that had none, and otherwise on the first report that
/// has the NaN. A name whose first report had only negative infinities is a mask, and an infinity
/// that has lasted for four steps is taken to be meant. A probe takes up to 65,536 names.
pub struct Probe {
    inspector: Option<Box<dyn Inspector>>,
    watch: Option<ReportWatch>,
    trail: Trail,
    numbers: HashMap<String, usize>,
    step: u64,
    pub(crate) watches_drift: bool,
}

impl Probe {
    pub(crate) fn new(
        inspector: Option<Box<dyn Inspector>>,
        stopper: Option<Stopper>,
        limit: usize,
    ) -> Self {
        let (watch, trail) = (stopper.map(ReportWatch::new), Trail::new(limit));
        Self { inspector, watch, trail, numbers: HashMap::new(), step: 1, watches_drift: false }
    }

    /// Whether anything looks at reports. If not, there is no need to prepare them.
    pub fn is_active(&self) -> bool {
        self.inspector.is_some() || self.watch.is_some()
    }

    /// Whether anything looks at finite tensors. If not, an [operation](Self::report_operation)
    /// need be reported only if its tensor is [not finite](crate::inspect::is_finite).
    /// The answer may change at the end of a step.
    pub fn wants_finite(&self) -> bool {
        self.inspector.as_ref().is_some_and(|inspector| inspector.is_attached())
            || self.watch.as_ref().is_some_and(ReportWatch::wants_finite)
    }

    /// Says which group a finding is to stop from now on, for a job that forms or changes it late.
    pub fn set_group(&mut self, group: &ProcessGroup) {
        let member = Membership::new(Some(group.brake()));
        self.inspector.iter_mut().for_each(|inspector| inspector.regrouped(&member));
        if let Some(watch) = &mut self.watch {
            watch.stopper.member = member;
        }
    }

    /// Numbers the current step, for a rank that has not made all of its job's.
    pub fn set_step(&mut self, step: u64) {
        self.step = step;
    }

    /// Shows a tensor, under a name whose scopes are joined by `/`. It may be on any device.
    ///
    /// # Errors
    /// If a watch is hit, or the tensor can't be read.
    #[track_caller]
    pub fn report<'a>(
        &mut self,
        name: &str,
        tensor: impl Into<TensorRef<'a>>,
    ) -> Result<(), Error> {
        self.show(name, None, tensor.into())
    }

    /// Shows a tensor with what made it, so that a NaN is followed back along the edges to its origin.
    ///
    /// # Errors
    /// If a watch is hit, or a tensor can't be read.
    #[track_caller]
    pub fn report_operation<'a>(
        &mut self,
        operation: &Operation<'_>,
        tensor: impl Into<TensorRef<'a>>,
    ) -> Result<(), Error> {
        self.show(operation.name, Some(operation), tensor.into())
    }

    #[track_caller]
    fn show(
        &mut self,
        name: &str,
        operation: Option<&Operation<'_>>,
        tensor: TensorRef<'_>,
    ) -> Result<(), Error> {
        if !self.is_active() {
            return Ok(());
        }
        if let Some(dtype) = tensor.element_type().dtype()
            && !matches!(dtype.class(), Bool | Signed | Unsigned | Float | BFloat)
        {
            return Err(Error::UnsupportedDType { name: name.into(), dtype });
        }
        let (number, location) = (self.number(name)?, Location::caller());
        let blame = operation.map(|it| self.trail.follow(self.step, number, it, tensor));
        let blame = blame.transpose()?.flatten();
        let report = Report { name, number, tensor, location, operation, blame };
        self.inspector.iter_mut().try_for_each(|inspector| inspector.reported(&report))?;
        self.watch.iter_mut().try_for_each(|watch| watch.report(self.step, &report, &self.trail))
    }

    fn number(&mut self, name: &str) -> Result<usize, Error> {
        match (self.numbers.get(name), self.numbers.len()) {
            (Some(&known), _) => Ok(known),
            (None, MAX_NAMES) => Err(Error::TooManyNames { name: name.into(), limit: MAX_NAMES }),
            (None, next) => Ok(*self.numbers.entry(name.into()).or_insert(next)),
        }
    }

    /// [`report`](Self::report), for elements in row-major order.
    #[track_caller]
    pub fn report_slice<T: Element>(
        &mut self,
        name: &str,
        elements: &[T],
        shape: &[usize],
    ) -> Result<(), Error> {
        self.report(name, TensorRef::from_slice(elements, shape)?)
    }

    /// Ends a step.
    ///
    /// # Errors
    /// If another rank's watch was hit.
    pub fn end_step(&mut self) -> Result<(), Error> {
        let step = self.step;
        self.step += 1;
        if self.watches_drift {
            drift::warn_if_unused(step);
        }
        self.trail.end_step();
        self.inspector.iter_mut().try_for_each(|inspector| inspector.reports_ended())?;
        self.watch.iter_mut().try_for_each(|watch| watch.end_step(step))
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Probe(step {}, {} names)", self.step, self.numbers.len())
    }
}
