//! A session's observer: it traces what is not finite, and shows that to an inspector and a watch.

use rankwise_runtime::{Event, Observer, Step, Stop};

use crate::drift::{GraphReplicas, Replicas};
use crate::error::Error;
use crate::graph::GraphWatch;
use crate::inspector::Inspector;
use crate::options::Options;
use crate::origin::Tracer;
use crate::stop::Stopper;

pub(crate) struct Attached {
    inspector: Option<Box<dyn Inspector>>,
    /// Whether the inspector has asked for this step.
    is_inspected: bool,
    watch: Option<GraphWatch>,
    replicas: Option<GraphReplicas>,
    needs_tracer: bool,
    tracer: Tracer,
    allows_sharding: bool,
}

impl Attached {
    pub fn new(
        inspector: Option<Box<dyn Inspector>>,
        stopper: Option<Stopper>,
        replicas: Option<Replicas>,
        options: &Options,
    ) -> Self {
        let watch = stopper.map(GraphWatch::new);
        Self {
            inspector,
            is_inspected: false,
            needs_tracer: watch.as_ref().is_some_and(GraphWatch::needs_tracer),
            watch,
            replicas: replicas.map(GraphReplicas::new),
            tracer: Tracer::new(options.dump_limit),
            allows_sharding: options.shard_updates,
        }
    }

    fn inspect(
        &mut self,
        call: impl FnOnce(&mut dyn Inspector) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.inspector.as_mut().filter(|_| self.is_inspected).map_or(Ok(()), |it| call(&mut **it))
    }

    fn traces(&self) -> bool {
        self.is_inspected || self.needs_tracer
    }
}

impl Observer for Attached {
    fn is_brief(&self) -> bool {
        !self.is_inspected && !self.watch.as_ref().is_some_and(GraphWatch::has_thresholds)
    }

    fn allows_sharding(&self) -> bool {
        self.allows_sharding
    }

    fn step_started(&mut self, step: &mut Step<'_>) -> Result<(), Stop> {
        if let Some(inspector) = &mut self.inspector {
            self.is_inspected = inspector.step_started(step)?;
        }
        self.replicas.iter_mut().try_for_each(|replicas| replicas.step_started(step))?;
        let seeks_infinities = self.watch.as_ref().is_some_and(GraphWatch::seeks_infinities);
        self.tracer.begin(step, self.is_inspected || seeks_infinities);
        Ok(self.watch.iter_mut().try_for_each(|watch| watch.step_started(step))?)
    }

    fn before(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        let taints = if self.traces() { self.tracer.before(event)? } else { Vec::new() };
        self.inspect(|inspector| inspector.before(event, &taints))?;
        let watch = self.watch.as_ref().filter(|_| !taints.is_empty());
        Ok(watch.map_or(Ok(()), |watch| watch.tainted(event, &taints))?)
    }

    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        let taints = if self.traces() { self.tracer.after(event)? } else { Vec::new() };
        self.inspect(|inspector| inspector.after(event, &taints))?;
        let Some(watch) = &self.watch else { return Ok(()) };
        if !taints.is_empty() {
            watch.tainted(event, &taints)?;
        }
        if watch.has_thresholds() {
            watch.after(event)?;
        }
        Ok(())
    }

    fn step_ended(
        &mut self,
        step: &mut Step<'_>,
        error: Option<&rankwise_runtime::Error>,
    ) -> Result<(), Stop> {
        if error.is_none() {
            self.tracer.step_succeeded();
        }
        let verdict = self.watch.iter_mut().try_for_each(|it| it.step_ended(step, error.is_some()));
        let replicas = self.replicas.as_ref().filter(|_| error.is_some());
        let verdict = verdict.and(replicas.and_then(GraphReplicas::verdict).map_or(Ok(()), Err));
        let failure =
            verdict.as_ref().err().map(Error::to_string).or(error.map(ToString::to_string));
        self.inspect(|inspector| inspector.step_ended(step, failure))?;
        Ok(verdict?)
    }
}
