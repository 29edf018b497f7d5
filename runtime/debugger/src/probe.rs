//! Watching and debugging code that has no graph.

use std::ops::{Deref, DerefMut};

/// A [`rankwise_watch::Probe`] that shows its tensors to a server too.
///
/// Its calls block while the debugger has the job paused, which it first does at the end of the
/// first step. They fail if the debugger ends the job.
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
#[derive(Debug)]
pub struct Probe(pub(crate) rankwise_watch::Probe);

impl Deref for Probe {
    type Target = rankwise_watch::Probe;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Probe {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
