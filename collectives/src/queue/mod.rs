//! Keeps a group's collectives in order, whichever threads start and run them.
//!
//! Entries leave the queue only under the engine's lock, so anyone who holds that may run the next:
//! the progress thread, a thread that waits, or a blocking call that has to queue behind them.

pub(crate) mod scope;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;
use std::{fmt, thread};

use crossbeam_channel::{Receiver, Sender};

use crate::engine::Engine;
use crate::health::{Health, Pace, Subject, Wait};
use crate::progress::{AbortOnPanic, ProgressThread, contain};
use crate::site::{Caller, Entered};
use crate::work::{Driver, Slot, Stage, Work};
use crate::{ArgumentError, Error, lock};

/// Past this many queued operations, whoever starts another first runs the oldest.
const MAX_QUEUED: usize = 16_384;
/// A thread that has lately had work looks for more this often, which spares short operations the
/// cost of waking it. Their callers usually run them first anyway.
const NAP: Duration = Duration::from_millis(1);
const IDLE_NAPS: u32 = 20;
/// An operation of at least this size is worth waking the thread for.
const URGENT_BYTES: usize = 32 << 10;

pub(crate) trait Entry: Send {
    /// The engine is there. An entry may take it for a while.
    fn run(&mut self, engine: &mut Option<Box<Engine>>);

    /// Hands over the outcome. This runs user code, so no lock may be held.
    fn finish(self: Box<Self>, health: &Health);
}

struct Started<B, F> {
    buffers: B,
    body: F,
    result: Option<Result<(), Error>>,
    slot: Arc<Slot<B, B>>,
}

impl<B, F> Entry for Started<B, F>
where
    B: Send,
    F: FnMut(&mut Option<Box<Engine>>, &mut B) -> Result<(), Error> + Send,
{
    fn run(&mut self, engine: &mut Option<Box<Engine>>) {
        self.slot.stage.begun.store(true, Ordering::Relaxed);
        self.result = Some((self.body)(engine, &mut self.buffers));
    }

    fn finish(self: Box<Self>, health: &Health) {
        match self.result.unwrap_or_else(|| Err(health.error(None))) {
            Ok(()) => self.slot.fill(self.buffers),
            Err(error) => self.slot.fail(error, self.buffers, health),
        }
    }
}

pub(crate) struct Queue {
    health: Arc<Health>,
    /// `None` once the group is closed.
    engine: Mutex<Option<Box<Engine>>>,
    pace: Pace,
    sender: Sender<Box<dyn Entry>>,
    receiver: Receiver<Box<dyn Entry>>,
    started: AtomicUsize,
    thread: ProgressThread,
    asleep: AtomicBool,
    stopping: AtomicBool,
}

impl Queue {
    pub(crate) fn new(health: Arc<Health>, engine: Engine) -> Arc<Self> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let (started, thread, asleep, stopping) = Default::default();
        let (pace, engine) = (engine.pace, Mutex::new(Some(Box::new(engine))));
        Arc::new(Self { health, engine, pace, sender, receiver, started, thread, asleep, stopping })
    }

    /// Runs `body` on this thread, after everything that is queued, for a call of the program.
    #[inline]
    #[track_caller]
    pub(crate) fn run<T>(
        self: &Arc<Self>,
        body: impl FnOnce(&mut Engine) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.run_for(Caller::here(), body)
    }

    #[inline]
    pub(crate) fn run_for<T>(
        self: &Arc<Self>,
        caller: Caller,
        body: impl FnOnce(&mut Engine) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let body = |engine: &mut Engine| {
            engine.caller = caller;
            body(engine)
        };
        self.run_unseen(body).inspect_err(|error| {
            if self.check_outside().is_ok() {
                self.health.note_shown(error);
            }
        })
    }

    /// Like [`run`](Self::run), where the program may not get the error.
    #[inline]
    pub(crate) fn run_unseen<T>(
        self: &Arc<Self>,
        body: impl FnOnce(&mut Engine) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let idle = self.engine.try_lock().ok().filter(|_| self.receiver.is_empty());
        let run = |engine: &mut Engine| {
            let on_panic = AbortOnPanic(&self.health, || ());
            let result = body(engine);
            std::mem::forget(on_panic);
            result
        };
        if idle.is_none()
            && let Err(refusal) = self.check_outside()
        {
            return scope::with_engine(&self.health, run).unwrap_or(Err(refusal.into()));
        }
        let mut guard = idle.unwrap_or_else(|| self.wait_for_turn());
        let engine = guard.as_mut().ok_or(Error::Closed)?;
        engine.pace = self.pace;
        run(engine)
    }

    /// Refuses a thread that holds the engine, and so would wait for itself.
    pub(crate) fn check_outside(&self) -> Result<(), ArgumentError> {
        scope::refusal(&self.health).map_or(Ok(()), Err)
    }

    /// Takes the engine once everything that is queued has run.
    #[cold]
    fn wait_for_turn(self: &Arc<Self>) -> MutexGuard<'_, Option<Box<Engine>>> {
        if self.health.is_interruptible() && !self.stopping.load(Ordering::Acquire) {
            // A wait for the lock could not be interrupted, but one for an empty entry can.
            self.enqueue((), 0, |_, ()| Ok(())).wait_completed(None);
        }
        let _blocked = Wait::blocked(&self.health);
        let mut guard = lock(&self.engine);
        while !self.receiver.is_empty() {
            self.run_next(guard, self.pace);
            guard = lock(&self.engine);
        }
        guard
    }

    /// Runs the oldest entry, and says whether there was one.
    #[inline(never)]
    fn run_next(&self, mut guard: MutexGuard<'_, Option<Box<Engine>>>, pace: Pace) -> bool {
        let Ok(mut entry) = self.receiver.try_recv() else { return false };
        if let Some(engine) = guard.as_mut() {
            engine.pace = pace;
            if catch_unwind(AssertUnwindSafe(|| entry.run(&mut guard))).is_err() {
                drop(AbortOnPanic(&self.health, || ()));
            }
        }
        drop(guard);
        contain(|| entry.finish(&self.health));
        true
    }

    /// Queues `body`, which moves about `bytes` bytes.
    #[track_caller]
    pub(crate) fn start<B: Send + 'static>(
        self: &Arc<Self>,
        buffers: B,
        bytes: usize,
        mut body: impl FnMut(&mut Engine, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        let caller = Caller::here();
        self.enqueue(buffers, bytes, move |engine, buffers| {
            let engine = engine.as_mut().ok_or(Error::Closed)?;
            engine.caller = caller;
            body(engine, buffers)
        })
    }

    /// Queues `body`, whose own blocking calls then run in its place.
    #[track_caller]
    pub(crate) fn start_task<B: Send + 'static>(
        self: &Arc<Self>,
        buffers: B,
        bytes: usize,
        mut body: impl FnMut(&mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        let (health, caller) = (self.health.clone(), Caller::of_task());
        self.enqueue(buffers, bytes, move |engine, buffers| {
            let _caller = Entered::new(caller);
            scope::enter(&health, ArgumentError::InsideTask, engine, || body(buffers))
        })
    }

    fn enqueue<B: Send + 'static>(
        self: &Arc<Self>,
        buffers: B,
        bytes: usize,
        body: impl FnMut(&mut Option<Box<Engine>>, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        if let Err(reason) = self.check_outside() {
            return Work::failed(reason.into(), buffers, self.clone());
        }
        let slot = Slot::new();
        self.make_room();
        self.push(Box::new(Started { buffers, body, result: None, slot: slot.clone() }));
        self.get_going(bytes);
        Work::new(slot, self.driver())
    }

    pub(crate) fn make_room(&self) {
        // Asking for the length costs more, and the queue is mostly empty.
        while !self.receiver.is_empty() && self.receiver.len() >= MAX_QUEUED {
            self.run_next(lock(&self.engine), self.pace);
        }
    }

    /// Gives `entry` its place in the order. It runs nothing, so the caller may hold a lock.
    pub(crate) fn push(&self, entry: Box<dyn Entry>) {
        let _the_receiver_is_ours = self.sender.send(entry);
        self.started.fetch_add(1, Ordering::SeqCst);
    }

    /// Sees to it that an entry of about `bytes` bytes, which has been pushed, will run.
    pub(crate) fn get_going(self: &Arc<Self>, bytes: usize) {
        let serve = || {
            let queue = self.clone();
            move || queue.serve()
        };
        if self.stopping.load(Ordering::Relaxed)
            || self.thread.ensure("rankwise-work", serve).is_err()
        {
            // Without a thread the operation still runs, only with no overlap.
            while self.run_next(lock(&self.engine), self.pace) {}
        } else if bytes >= URGENT_BYTES || self.asleep.load(Ordering::SeqCst) {
            self.thread.unpark();
        }
    }

    pub(crate) fn driver(self: &Arc<Self>) -> std::sync::Weak<dyn Driver> {
        Arc::<Self>::downgrade(self)
    }

    fn serve(&self) {
        let (mut seen, mut naps) = (0, 0);
        while !self.stopping.load(Ordering::Acquire) {
            while !self.receiver.is_empty() {
                self.run_next(lock(&self.engine), Pace::Background);
            }
            let started = self.started.load(Ordering::SeqCst);
            naps = if std::mem::replace(&mut seen, started) == started { naps + 1 } else { 0 };
            if naps < IDLE_NAPS {
                thread::park_timeout(NAP);
                continue;
            }
            self.asleep.store(true, Ordering::SeqCst);
            if self.started.load(Ordering::SeqCst) == seen {
                thread::park();
            }
            self.asleep.store(false, Ordering::SeqCst);
            naps = 0;
        }
    }

    /// Stops the progress thread and gives up the engine. The queue must be empty.
    pub(crate) fn close(&self) -> Option<Box<Engine>> {
        self.stopping.store(true, Ordering::Release);
        self.thread.join();
        lock(&self.engine).take()
    }
}

impl Driver for Queue {
    fn help(&self, stage: &Stage) {
        let mut wait = Wait::on(Subject::Work, &self.health, Pace::Polite);
        // A later entry may depend on what the waiter does next, so it must not run on this thread.
        let run_next =
            |guard| !stage.begun.load(Ordering::Relaxed) && self.run_next(guard, self.pace);
        while !stage.is_done() {
            let ran = match self.engine.try_lock() {
                Ok(guard) => run_next(guard),
                Err(TryLockError::Poisoned(poisoned)) => run_next(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => false,
            };
            // Yielding gives this core to the progress thread, should it be the one at work.
            if !ran && !wait.back_off() {
                return self.hurry();
            }
        }
    }

    fn hurry(&self) {
        self.thread.unpark();
    }

    fn health(&self) -> &Arc<Health> {
        &self.health
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("queued", &self.receiver.len()).finish_non_exhaustive()
    }
}
