//! Watching and debugging code that has no graph.

use std::fmt;

use rankwise_devices::{Element, TensorRef};
use rankwise_watch::Error;

/// Takes named tensors from a training loop, and treats each as a node's output. Unlike
/// [`rankwise_watch::Probe`], it shows them to a server too.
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
pub struct Probe(pub(crate) rankwise_watch::Probe);

impl Probe {
    /// Whether anything looks at reports. If not, there is no need to prepare them.
    pub fn is_active(&self) -> bool {
        self.0.is_active()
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
        self.0.report(name, tensor)
    }

    /// [`report`](Self::report), for elements in row-major order.
    #[track_caller]
    pub fn report_slice<T: Element>(
        &mut self,
        name: &str,
        elements: &[T],
        shape: &[usize],
    ) -> Result<(), Error> {
        self.0.report_slice(name, elements, shape)
    }

    /// Ends a step. This is where a debugger pauses the job, the first time too.
    ///
    /// # Errors
    /// If another rank's watch was hit, or the debugger ends the job.
    pub fn end_step(&mut self) -> Result<(), Error> {
        self.0.end_step()
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
