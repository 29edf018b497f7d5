//! How a collective on device buffers joins its group's queue.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::ProcessGroup;
use crate::device::{Held, Lane, Operands, Plan, Request, Transfer, device_failure};
use crate::engine::Engine;
use crate::engine::seat::Seat;
use crate::health::Health;
use crate::progress::contain;
use crate::work::Driver;
use crate::{ArgumentError, Error, Work, queue};

struct Queued<B> {
    transfer: Arc<Transfer>,
    held: Arc<Held<B>>,
    result: Option<Result<(), Error>>,
}

impl<B: Send + 'static> queue::Job for Queued<B> {
    fn run(&mut self, engine: &mut Option<Engine>) {
        let Some(engine) = engine else { return };
        self.held.slot.stage.begun.store(true, Ordering::Relaxed);
        self.held.rest.stage.begun.store(true, Ordering::Relaxed);
        let result = engine.run_on_device(&self.transfer);
        // Under the engine's lock, so that the host's tick never goes back.
        self.transfer.conclude(result.is_ok());
        self.result = Some(result);
    }

    fn finish(mut self: Box<Self>, health: &Health) {
        let result = self.result.take().unwrap_or_else(|| {
            self.transfer.conclude(false);
            Err(health.error(None))
        });
        contain(|| self.held.finish(result, health));
        self.transfer.lane.clone().discard(self);
    }
}

impl ProcessGroup {
    /// Whether NCCL carries this group's collectives between GPUs.
    ///
    /// The ranks decide in the first collective that it could carry, and until then this is false.
    /// They choose it if each has a GPU of its own, the same version of NCCL, and
    /// [`Options::nccl`](crate::Options::nccl). Reductions that it lacks still go through the host.
    pub fn uses_nccl(&self) -> bool {
        self.lane.get().is_some_and(|lane| lane.uses_nccl.get() == Some(&true))
    }

    #[inline(never)]
    pub(super) fn run_on_device(
        &self,
        request: Request<'_>,
        operands: Operands,
    ) -> Result<(), Error> {
        // Waking the progress thread would only take the operation from this one.
        self.queue_on_device(request, operands, (), 0).outlast(&self.health)
    }

    pub(super) fn start_on_device<B: Send + 'static>(
        &self,
        request: Request<'_>,
        operands: Operands,
        buffers: B,
    ) -> Work<B> {
        self.queue_on_device(request, operands, buffers, usize::MAX)
    }

    fn queue_on_device<B: Send + 'static>(
        &self,
        request: Request<'_>,
        operands: Operands,
        buffers: B,
        urgency: usize,
    ) -> Work<B> {
        if self.check_process().is_err() {
            return self.inherited(buffers);
        }
        let transfer = match self.transfer(request, operands) {
            Ok(transfer) => transfer,
            Err(error) => {
                return self.start(0, buffers, move |engine, _| match &error {
                    Error::Argument(reason) => Err(engine.refuse(reason.clone())),
                    other => Err(other.clone()),
                });
            }
        };
        let held = Held::new(buffers, transfer.clone());
        let job = Box::new(Queued { transfer: transfer.clone(), held: held.clone(), result: None });
        self.queue.make_room();
        transfer.admit(|| self.queue.push(job));
        self.queue.get_going(urgency);
        Work::new(held.slot.clone(), self.queue.driver()).on_device(held)
    }

    fn transfer(&self, request: Request<'_>, operands: Operands) -> Result<Arc<Transfer>, Error> {
        self.queue.check_outside()?;
        let device = operands.device()?;
        let plan = Plan::new(Seat { rank: self.rank, size: self.size() }, request, &operands)?;
        let failure = |error| device_failure(&self.health, device, error);
        let lane = match self.lane.get() {
            Some(lane) => lane,
            None => {
                let lane = Lane::new(&operands.homes[0], self.size()).map_err(failure)?;
                self.lane.get_or_init(|| lane)
            }
        };
        if lane.device() != device {
            let others = "the group's earlier collectives were";
            return Err(ArgumentError::Device { device, others, expected: lane.device() }.into());
        }
        let driver: Arc<dyn Driver> = self.queue.clone();
        let (allows_nccl, backlog) = (self.options().allows_nccl(), self.job.backlog.clone());
        Transfer::new(plan, lane.clone(), operands.homes, allows_nccl, &driver, backlog)
            .map_err(failure)
    }
}
