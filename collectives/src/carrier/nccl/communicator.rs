//! A group's communicator, and the two threads that serve it.
//!
//! Any call into NCCL may wait for a peer that has died, so the group's own thread makes none. The
//! *helper* joins, and launches what was started before the ranks had chosen NCCL. The *guard*
//! watches over graphs' replays, and aborts the communicator as soon as the group has failed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use rankwise_devices::cuda::Current;
use rankwise_devices::{Device, Stream};

use super::api::{Api, Outcome, UniqueId};
use super::comm::Comm;
use super::replays::Replays;
use super::{freeing, program};
use crate::device::{Addresses, Backlog, Direct, Transfer, device_failure, watch};
use crate::health::{Awaited, Health, mark_progress_thread};
use crate::operation::Plan;
use crate::{Call, Error};

/// Closing waits this long for NCCL's memory, whose freeing may wait for every stream of the device.
const FREEING_LIMIT: Duration = Duration::from_secs(5);
/// An error of NCCL's waits this long for the control channel to name a rank that caused it.
const EXPLANATION_LIMIT: Duration = Duration::from_secs(1);
/// An abort may let peers' kernels finish with wrong data, so the news of the failure goes first.
const HEAD_START: Duration = Duration::from_millis(20);
/// How often the guard looks for a replay.
const PATROL: Duration = Duration::from_millis(50);

#[derive(Debug)]
struct Shared {
    comm: Comm,
    /// The trial's, which also stands for the GPU.
    stream: Stream,
    replays: Replays,
    is_ready: AtomicBool,
    is_closed: AtomicBool,
    /// The first, and when it was noticed.
    error: OnceLock<(String, Instant)>,
    guard: OnceLock<Thread>,
}

/// Dropping it aborts whatever it is doing, and frees it.
#[derive(Debug)]
pub(crate) struct Communicator {
    shared: Arc<Shared>,
    helper: Stream,
    /// Disconnects when the guard has freed it.
    gone: Receiver<()>,
}

impl Communicator {
    /// Begins to join the others, as the rank of so many that `place` gives, for the group of `first`.
    pub(crate) fn start(
        api: &'static Api,
        id: UniqueId,
        place: (usize, usize),
        first: &Transfer,
    ) -> Result<Self, Error> {
        let device = Device::of(&first.side.stream);
        let shared = Arc::new(Shared {
            comm: Comm::new(api),
            stream: device.new_stream().map_err(|error| first.failure(error))?,
            replays: Replays::new(&device).map_err(|error| first.failure(error))?,
            is_ready: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            error: OnceLock::new(),
            guard: OnceLock::new(),
        });
        let ((alive, gone), it) = (crossbeam_channel::bounded(0), shared.clone());
        let (health, backlog) = (first.health.clone(), first.backlog.clone());
        let guard = thread::Builder::new().name("rankwise-nccl".into()).spawn(move || {
            let _alive: Sender<()> = alive;
            it.guard(health, &backlog, place);
        });
        let guard = guard.map_err(|error| first.failure(error))?.thread().clone();
        shared.guard.get_or_init(|| guard.clone()).unpark();
        first.health.on_news(move || guard.unpark());

        let (helper, it) = (Device::cpu().stream().clone(), shared.clone());
        let (weak, health, freed) =
            (Arc::downgrade(&it), Arc::downgrade(&first.health), gone.clone());
        let is_due = move || {
            weak.upgrade().is_none_or(|it| it.is_closed())
                || health.upgrade().is_none_or(|it| it.has_failed())
        };
        drop(helper.enqueue(move || {
            let is_ready = it.attempt(|| it.join(id, place)) && !it.comm.is_ending();
            freeing::await_at_exit(freed, is_due);
            it.is_ready.store(is_ready, Ordering::Release);
        }));
        Ok(Self { shared, helper, gone })
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.shared.is_ready.load(Ordering::Acquire)
    }

    /// What has gone wrong, if anything is known to have.
    pub(crate) fn error(&self) -> Option<&str> {
        self.shared.error.get().map(|(error, _)| error.as_str())
    }

    pub(crate) fn launcher(&self) -> Arc<dyn Direct> {
        self.shared.clone()
    }

    /// Has the helper launch a transfer, unless somebody else does first.
    pub(crate) fn launch_aside(&self, transfer: Arc<Transfer>) {
        drop(self.helper.enqueue(move || transfer.commit()));
    }

    pub(crate) fn note_captured(&self, call: Call) {
        self.shared.replays.note(call);
    }

    /// Fails the group for an error of NCCL's that nothing else has explained.
    pub(crate) fn inspect(&self, health: &Health) -> Result<(), Error> {
        self.shared.inspect(health)
    }
}

impl Shared {
    /// Keeps the error of `call`, which is not made after an earlier one. Says whether all is well.
    fn attempt(&self, call: impl FnOnce() -> Outcome) -> bool {
        let keep = |error| self.error.get_or_init(|| (error, Instant::now()));
        self.error.get().is_none() && call().map_err(keep).is_ok()
    }

    fn join(&self, id: UniqueId, place: (usize, usize)) -> Outcome {
        let current = Current::of(&self.stream).map_err(|error| error.to_string())?;
        self.comm.join(&current, id, place)?;
        program::try_out(&self.comm, &self.stream, place)
    }

    fn inspect(&self, health: &Health) -> Result<(), Error> {
        self.attempt(|| self.comm.inspect());
        match self.error.get() {
            Some((error, since)) if since.elapsed() > EXPLANATION_LIMIT => {
                let error = format_args!("{error} (RANKWISE_NCCL=0 does without NCCL)");
                Err(device_failure(health, self.stream.device(), error))
            }
            _ => Ok(()),
        }
    }

    fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    fn wake_guard(&self) {
        self.guard.get().into_iter().for_each(Thread::unpark);
    }

    fn guard(&self, health: Arc<Health>, backlog: &Backlog, (rank, size): (usize, usize)) {
        mark_progress_thread();
        let peers = Vec::from_iter((0..size).filter(|&it| it != rank).map(Awaited::Message));
        while !self.is_closed() && !health.has_failed() {
            if let Some(inside) = self.replays.find() {
                let is_over = || inside.has_moved() || self.is_closed();
                let _the_loop_looks =
                    watch(&health, inside.call, &peers, is_over, || self.inspect(&health));
            }
            match self.replays.are_possible() {
                _ if health.has_failed() => {}
                true => thread::park_timeout(PATROL),
                false => thread::park(),
            }
        }
        let has_failed = health.has_failed();
        if has_failed {
            // From now on, a replay gives wrong data and no error.
            if self.replays.are_expected() {
                backlog.ledger.spoil(&health, self.stream.device(), 0);
            }
            health.flush();
            thread::sleep(HEAD_START);
        }
        drop(health);
        let current = Current::of(&self.stream).map_err(|error| error.to_string());
        // Destroying may wait for peers. Only a replay can be under way after the closing barriers.
        let ended = current.and_then(|current| match self.replays.are_possible() && !has_failed {
            true => self.comm.destroy(&current),
            false => self.comm.abort(&current),
        });
        ended.unwrap_or_else(|error| log::warn!("{error}"));
    }
}

impl Direct for Shared {
    fn launch(&self, plan: &Plan, addresses: &Addresses, stream: &Stream) -> bool {
        self.attempt(|| program::queue(&self.comm, plan, addresses, stream))
    }

    fn capture(&self, plan: &Plan, addresses: &Addresses, stream: &Stream) -> bool {
        let is_captured = self.attempt(|| {
            let queue = || program::queue(&self.comm, plan, addresses, stream);
            self.replays.mark(stream, queue).map_err(|error| error.to_string())?
        });
        self.wake_guard();
        is_captured
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::SeqCst);
        self.shared.wake_guard();
        // NCCL keeps it until the program has dropped its graphs.
        if !self.shared.replays.are_possible()
            && self.gone.recv_timeout(FREEING_LIMIT).is_err_and(|error| error.is_timeout())
        {
            log::warn!("NCCL's communicator has not been freed after {FREEING_LIMIT:?}");
        }
    }
}
