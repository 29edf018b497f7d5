//! How a collective on device buffers joins its group's queue.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::ProcessGroup;
use crate::device::{Held, Operands, Request, SideStream, Transfer, UNPREPARED, device_failure};
use crate::engine::Engine;
use crate::health::Health;
use crate::operation::{Operation, Plan};
use crate::progress::contain;
use crate::site::Caller;
use crate::work::Driver;
use crate::{ArgumentError, Error, Work, queue};

thread_local! {
    static IS_IN_STREAM: Cell<bool> = const { Cell::new(false) };
}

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
    /// They choose it if each has a GPU of its own, the same version of NCCL (2.22 or later), and
    /// [`Options::nccl`](crate::Options::nccl), and if a trial of it succeeds. Ranks with different
    /// values of `NCCL_HOSTID` count as having different GPUs, as they do for NCCL.
    ///
    /// NCCL rounds sums in its own way. Messages, and the reductions that it lacks, still go through
    /// the host: bitwise ones, those of `bool`, 16-bit integers and 8-bit floats, products of complex
    /// numbers, averages of integers, a scaled sum whose scale the dtype can't hold, and the minimum
    /// and maximum of floats, in which NCCL would skip a NaN.
    ///
    /// A collective that NCCL carries may be captured in a CUDA graph, if all ranks capture it. The
    /// call returns once they have, and the caller keeps the buffers for as long as the graph. The
    /// group watches over replays until it is closed: one that waits for a dead rank, or past the
    /// timeout, fails the group.
    pub fn uses_nccl(&self) -> bool {
        self.side_stream.get().is_some_and(|side| side.direct().is_some())
    }

    /// Whether a stream has gone on with the output of an operation that has failed, as it does
    /// after [`Work::synchronize`].
    pub fn has_spoiled_a_stream(&self) -> bool {
        self.health.has_spoiled_a_stream()
    }

    /// Has NCCL run the collectives that `start` starts on their buffers' own stream, and not beside it.
    ///
    /// That saves passing work between two streams, where the caller would
    /// [synchronize](Work::synchronize) at once anyway, which it must still do.
    pub fn in_stream<T>(start: impl FnOnce() -> T) -> T {
        struct Restore(bool);
        impl Drop for Restore {
            fn drop(&mut self) {
                IS_IN_STREAM.set(self.0);
            }
        }
        let _restore = Restore(IS_IN_STREAM.replace(true));
        start()
    }

    /// What every operation on host memory, and every message, begins with.
    #[inline]
    pub(super) fn check_call(&self) -> Result<(), Error> {
        self.check_process()?;
        // Within a task, the group's later transfers could get no verdict.
        self.job.backlog.check_streams(&self.health, || self.queue.check_outside().is_ok());
        Ok(())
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
        self.job.backlog.check_streams(&self.health, || false);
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
        // The calls are compared meanwhile, since a launch may wait for a peer that has made another.
        // That is not worth waking a thread for.
        self.queue.get_going(if transfer.is_eager { 0 } else { urgency });
        if transfer.is_eager {
            transfer.commit();
        }
        let work = Work::new(held.slot.clone(), self.queue.driver()).on_device(held);
        if transfer.is_captured {
            // No graph is replayed with calls that differ.
            work.wait_completed(None);
        }
        work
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
        let is_captured = operands.is_captured()?;
        let side = match self.side_stream.get() {
            Some(side) => side,
            // Its allocations would spoil the capture.
            None if is_captured => return Err(ArgumentError::Capture { reason: UNPREPARED }.into()),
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
        let (allows_nccl, is_in_stream) = (self.options().allows_nccl(), IS_IN_STREAM.get());
        let request = Request { plan, operands, allows_nccl, is_in_stream, is_captured };
        Transfer::new(request, side.clone(), &driver, self.job.backlog.of(device))
    }
}
