//! Watching code that has no graph.

use std::collections::HashMap;
use std::fmt;
use std::panic::Location;

use rankwise_devices::DTypeClass::{BFloat, Bool, Float, Signed, Unsigned};
use rankwise_devices::{Element, TensorRef};

use crate::error::Error;
use crate::inspector::{Inspector, Report};
use crate::reports::ReportWatch;
use crate::stop::Stopper;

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
pub struct Probe {
    inspector: Option<Box<dyn Inspector>>,
    watch: Option<ReportWatch>,
    numbers: HashMap<String, usize>,
    step: u64,
}

impl Probe {
    pub(crate) fn new(inspector: Option<Box<dyn Inspector>>, stopper: Option<Stopper>) -> Self {
        Self { inspector, watch: stopper.map(ReportWatch::new), numbers: HashMap::new(), step: 1 }
    }

    /// Whether anything looks at reports. If not, there is no need to prepare them.
    pub fn is_active(&self) -> bool {
        self.inspector.is_some() || self.watch.is_some()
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
        if !self.is_active() {
            return Ok(());
        }
        let tensor = tensor.into();
        if let Some(dtype) = tensor.element_type().dtype()
            && !matches!(dtype.class(), Bool | Signed | Unsigned | Float | BFloat)
        {
            return Err(Error::UnsupportedDType { name: name.into(), dtype });
        }
        let (number, location) = (self.number(name)?, Location::caller());
        let report = Report { name, number, tensor, location };
        self.inspector.iter_mut().try_for_each(|inspector| inspector.reported(&report))?;
        self.watch.iter_mut().try_for_each(|watch| watch.report(self.step, &report))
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
        self.inspector.iter_mut().try_for_each(|inspector| inspector.reports_ended())?;
        self.watch.iter_mut().try_for_each(|watch| watch.end_step(step))
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Probe(step {}, {} names)", self.step, self.numbers.len())
    }
}
