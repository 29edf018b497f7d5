//! Watching code that has no graph.

use std::collections::HashMap;
use std::fmt;
use std::panic::Location;

use rankwise_collectives::ProcessGroup;
use rankwise_devices::DTypeClass::{BFloat, Bool, Float, Signed, Unsigned};
use rankwise_devices::{Element, TensorRef};

use crate::client::{Entry, Seat};
use crate::watch::{ReportWatch, Watch};
use crate::{Debugger, Error, lock};

/// The kind of node that a report is.
pub(crate) const KIND: &str = "report";
/// Names that count the steps would otherwise take ever more memory.
const MAX_NAMES: usize = 1 << 16;

/// Takes named tensors from a training loop, and treats each as a node's output.
///
/// With nothing to watch for, its calls do nothing. All ranks should report the same names in the
/// same order, and a gradient before it is all-reduced.
///
/// ```
/// let mut probe = rankwise_debugger::Probe::from_env(None)?;
/// for _ in 0..3 {
///     let logits = [0.5f32; 6];
///     probe.report_slice("head/logits", &logits, &[2, 3])?;
///     probe.end_step()?;
/// }
/// # Ok::<(), rankwise_debugger::Error>(())
/// ```
pub struct Probe {
    client: Option<Seat>,
    watch: Option<ReportWatch>,
    names: HashMap<String, usize>,
    step: u64,
    hold_limit: usize,
    /// What more may be held for a server. `None` until the step's first report.
    room: Option<usize>,
}

impl Probe {
    /// A probe that does what the environment asks for. `group` is the job's, if it has one.
    ///
    /// # Errors
    /// If a variable can't be understood.
    pub fn from_env(group: Option<&ProcessGroup>) -> Result<Self, Error> {
        Ok(group.into_iter().fold(Debugger::from_env()?, Debugger::group).probe())
    }

    pub(crate) fn new(client: Option<Seat>, watch: Option<Watch>, hold_limit: usize) -> Self {
        let watch = watch.map(ReportWatch::new);
        Self { client, watch, names: HashMap::new(), step: 1, hold_limit, room: None }
    }

    /// Whether anything looks at reports. If not, there is no need to prepare them.
    pub fn is_active(&self) -> bool {
        self.client.is_some() || self.watch.is_some()
    }

    /// Shows a tensor, under a name whose scopes are joined by `/`. It may be on any device. This
    /// blocks while a debugger has the job paused.
    ///
    /// # Errors
    /// If a watch is hit, the debugger ends the job, or the tensor can't be read.
    #[track_caller]
    pub fn report<'a>(
        &mut self,
        name: &str,
        tensor: impl Into<TensorRef<'a>>,
    ) -> Result<(), Error> {
        let (tensor, at) = (tensor.into(), Location::caller());
        if !self.is_active() {
            return Ok(());
        }
        if let Some(dtype) = tensor.element_type().dtype()
            && !matches!(dtype.class(), Bool | Signed | Unsigned | Float | BFloat)
        {
            return Err(Error::UnsupportedDType { name: name.into(), dtype });
        }
        let (known, count) = (self.names.get(name).copied(), self.names.len());
        if known.is_none() {
            if count == MAX_NAMES {
                return Err(Error::TooManyNames { name: name.into(), limit: MAX_NAMES });
            }
            self.names.insert(name.into(), count);
        }
        if let Some(Seat { client, graph }) = &self.client {
            let entry = known.is_none().then(|| Entry {
                name: name.into(),
                kind: KIND,
                is_collective: false,
                inputs: Vec::new(),
                outputs: vec![(
                    tensor.element_type(),
                    tensor.shape().iter().map(|&size| (Some(size), String::new())).collect(),
                )],
                attributes: String::new(),
                file: at.file().into(),
                line: at.line(),
            });
            let mut client = lock(client);
            let room = self.room.get_or_insert_with(|| {
                client.reports_started(*graph);
                self.hold_limit
            });
            client.reported(*graph, (known.unwrap_or(count), entry), tensor, room)?;
        }
        self.watch.iter_mut().try_for_each(|watch| watch.report(self.step, name, tensor, at))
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

    /// Ends a step. This is where a debugger pauses the job, the first time too.
    ///
    /// # Errors
    /// If another rank's watch was hit, or the debugger ends the job.
    pub fn end_step(&mut self) -> Result<(), Error> {
        let step = self.step;
        self.step += 1;
        if let Some(Seat { client, graph }) = &self.client {
            let mut client = lock(client);
            if self.room.take().is_none() {
                client.reports_started(*graph);
            }
            client.reports_ended(*graph)?;
        }
        self.watch.iter_mut().try_for_each(|watch| watch.end_step(step))
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Probe(step {}, {} names)", self.step, self.names.len())
    }
}
