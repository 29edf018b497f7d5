//! How a collective on device buffers joins its group's queue.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::ProcessGroup;
use crate::device::{Held, Operands, SideStream, Transfer, device_failure};
use crate::engine::Engine;
use crate::health::Health;
use crate::operation::{Operation, Plan};
use crate::progress::contain;
use crate::site::Caller;
use crate::work::Driver;
use crate::{ArgumentError, Error, Work, queue};

struct Queued<B> {
    caller: Caller,
    transfer: Arc<Transfer>,
    held: Arc<Held<B>>,
    result: Option<Result<(), Error>>,
}

impl<B: Send + 'static> queue::Entry for Queued<B> {
    fn run(&mut self, engine: &mut Option<Box<Engine>>) {
        let Some(engine) = engine else { return };
        self.held.slot.stage.begun.store(true, Ordering::Relaxed);
        self.held.rest.stage.begun.store(true, Ordering::Relaxed);
        engine.caller = self.caller;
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
        self.transfer.side.clone().discard(self);
    }
}

impl ProcessGroup {
    /// Whether NCCL carries this group's collectives between GPUs.
    ///
    /// The ranks decide in the first collective that it could carry, and until then this is false.
    /// They choose it if each has a GPU of its own, the same version of NCCL, and
    /// [`Options::nccl`](crate::Options::nccl). Reductions that it lacks still go through the host.
    pub fn uses_nccl(&self) -> bool {
        self.side_stream.get().is_some_and(|side| side.uses_nccl.get() == Some(&true))
    }

    /// The progress thread is woken as for an operation of `urgency` bytes.
    #[track_caller]
    pub(super) fn queue_on_device<B: Send + 'static>(
        &self,
        operation: &Operation<'_>,
        operands: Operands,
        buffers: B,
        urgency: usize,
    ) -> Work<B> {
        if let Err(error) = self.check_process() {
            return Work::failed(error, buffers, self.queue.clone());
        }
        let transfer = match self.transfer(operation, operands) {
            Ok(transfer) => transfer,
            Err(error) => {
                return self.queue.start(buffers, 0, move |engine, _| match &error {
                    Error::Argument(reason) => Err(engine.refuse(reason.clone())),
                    other => Err(other.clone()),
                });
            }
        };
        let held = Held::new(buffers, transfer.clone());
        let entry = Box::new(Queued {
            caller: Caller::here(),
            transfer: transfer.clone(),
            held: held.clone(),
            result: None,
        });
        self.queue.make_room();
        transfer.admit(|| self.queue.push(entry));
        self.queue.get_going(urgency);
        Work::new(held.slot.clone(), self.queue.driver()).on_device(held)
    }

    fn transfer(
        &self,
        operation: &Operation<'_>,
        mut operands: Operands,
    ) -> Result<Arc<Transfer>, Error> {
        self.queue.check_outside()?;
        let device = operands.device()?;
        let plan = Plan::new(operation, &operands.buffers(), self.rank, self.size())?;
        let failure = |error| device_failure(&self.health, device, error);
        let side = match self.side_stream.get() {
            Some(side) => side,
            None => {
                let side = SideStream::new(&operands.homes[0], self.size()).map_err(failure)?;
                self.side_stream.get_or_init(|| side)
            }
        };
        if side.device() != device {
            let others = "the group's earlier collectives were";
            return Err(ArgumentError::Device { device, others, expected: side.device() }.into());
        }
        let driver: Arc<dyn Driver> = self.queue.clone();
        let (allows_nccl, backlog) = (self.options().allows_nccl(), self.job.backlog.clone());
        Transfer::new(plan, side.clone(), operands, allows_nccl, &driver, backlog).map_err(failure)
    }
}
