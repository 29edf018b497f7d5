//! The hook through which a debugger sees what a watch sees.

use std::panic::Location;

use rankwise_devices::TensorRef;
use rankwise_runtime::{Event, Step};

use crate::error::Error;
use crate::membership::Membership;
use crate::operation::Operation;
use crate::origin::Taint;
use crate::trail::Blame;

/// Is shown each value of a session or a probe before the watch tests it, and so before a hit ends
/// the job. Any method may block, which pauses the job, and its error ends the job.
///
/// A session calls the first four methods, and a probe the others.
pub trait Inspector: Send + Sync {
    /// A run starts. Returns whether to be shown the rest of it.
    fn step_started(&mut self, step: &mut Step<'_>) -> Result<bool, Error>;

    /// A node is about to run. If it is a collective, `taints` is what it will spread.
    fn before(&mut self, event: &Event<'_>, taints: &[Taint]) -> Result<(), Error>;

    /// It has run, and `taints` has those of its outputs that are not finite. After them come the
    /// values inside a fusion that were not finite, and have decided a finite output.
    fn after(&mut self, event: &Event<'_>, taints: &[Taint]) -> Result<(), Error>;

    /// The run has ended, with the text of its error or of a watch's finding.
    fn step_ended(&mut self, step: &Step<'_>, failure: Option<String>) -> Result<(), Error>;

    /// A probe has been given a tensor.
    fn reported(&mut self, report: &Report<'_>) -> Result<(), Error>;

    /// A probe's step has ended.
    fn reports_ended(&mut self) -> Result<(), Error>;

    /// A probe's job has formed its group, or may have changed it.
    fn regrouped(&mut self, _member: &Membership) {}

    /// Whether it still wants to see a probe's finite tensors.
    fn is_attached(&self) -> bool {
        true
    }
}

/// A tensor that a [`Probe`](crate::Probe) has been given.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Report<'a> {
    /// Its name.
    pub name: &'a str,
    /// How many other names the probe had been given before it first got this one.
    pub number: usize,
    /// Its elements, on any device.
    pub tensor: TensorRef<'a>,
    /// The call that gave it.
    pub location: &'a Location<'a>,
    /// What made it, if the probe was told. That has a source line of its own.
    pub operation: Option<&'a Operation<'a>>,
    /// Why the operation's tensor is not finite, if it isn't.
    pub blame: Option<Blame>,
}

impl Report<'_> {
    /// The kind of node that a report stands for.
    pub const KIND: &'static str = "report";
}
