//! Threads that help whoever calls a large kernel.
//!
//! Unlike rayon's pool, this one can still be called in a forked child. The threads are the
//! library's and never a kernel's, so unloading a kernel is safe.
#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long a thread polls before it sleeps. Kernels tend to come in quick succession.
const SPIN: Duration = Duration::from_micros(50);

type Work<'a> = &'a (dyn Fn() + Sync);

/// The helpers start when first needed. The caller works too, and never waits for one to arrive.
#[derive(Debug)]
pub(crate) struct Pool {
    threads: usize,
    /// A forked child has none of the helpers, and may find the locks held for ever.
    process: u32,
    /// Held for the length of a job.
    helpers: Mutex<Vec<JoinHandle<()>>>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    job: Mutex<Job>,
    posted: Condvar,
    finished: Condvar,
    /// These two change under the lock, and are atomic only to be polled.
    postings: AtomicUsize,
    working: AtomicUsize,
    panicked: AtomicBool,
}

#[derive(Default)]
struct Job {
    work: Option<Work<'static>>,
    helpers_wanted: usize,
    is_closed: bool,
}

impl Pool {
    pub fn new(threads: usize) -> Self {
        let (helpers, shared) = Default::default();
        Self { threads, process: std::process::id(), helpers, shared }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `task` once with each number below `tasks`, on at most `threads` threads. If the
    /// helpers are busy with another caller's job, this one works alone.
    pub fn run(&self, threads: usize, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let wanted = threads.min(self.threads).min(tasks).saturating_sub(1);
        let may_share = wanted > 0 && self.process == std::process::id();
        let Some(mut helpers) = may_share.then(|| self.helpers.try_lock().ok()).flatten() else {
            return (0..tasks).for_each(task);
        };
        while helpers.len() < wanted {
            let shared = Arc::clone(&self.shared);
            let builder = thread::Builder::new().name("rankwise-jit".into());
            let Ok(helper) = builder.spawn(move || shared.serve()) else { break };
            helpers.push(helper);
        }
        let next = AtomicUsize::new(0);
        let work = || {
            let claim =
                || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < tasks);
            std::iter::from_fn(claim).for_each(task);
        };
        // SAFETY: only the lifetime changes, and `withdraw`, which no panic can skip, returns once
        // no helper has the reference or can get it.
        let posted = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(&work) };
        self.shared.post(Job { work: Some(posted), helpers_wanted: wanted, is_closed: false });
        self.shared.perform(&work);
        self.shared.withdraw();
        let panicked = self.shared.panicked.swap(false, Ordering::Relaxed);
        drop(helpers);
        assert!(!panicked, "a kernel's task panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let helpers =
            std::mem::take(self.helpers.get_mut().unwrap_or_else(PoisonError::into_inner));
        if self.process != std::process::id() {
            return std::mem::forget(helpers);
        }
        self.shared.post(Job { is_closed: true, ..Job::default() });
        helpers.into_iter().for_each(|helper| drop(helper.join()));
    }
}

impl Shared {
    fn job(&self) -> MutexGuard<'_, Job> {
        self.job.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, new: Job) {
        let mut job = self.job();
        *job = new;
        self.postings.fetch_add(1, Ordering::Relaxed);
        drop(job);
        self.posted.notify_all();
    }

    fn perform(&self, work: Work<'_>) {
        if panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.panicked.store(true, Ordering::Relaxed);
        }
    }

    fn withdraw(&self) {
        self.job().work = None;
        drop(self.wait(&self.finished, || self.working.load(Ordering::Relaxed) == 0));
    }

    fn serve(&self) {
        let mut seen = 0;
        loop {
            let mut job = self.wait(&self.posted, || self.postings.load(Ordering::Relaxed) != seen);
            seen = self.postings.load(Ordering::Relaxed);
            if job.is_closed {
                return;
            }
            let Some(work) = job.work.filter(|_| job.helpers_wanted > 0) else { continue };
            job.helpers_wanted -= 1;
            self.working.fetch_add(1, Ordering::Relaxed);
            drop(job);
            self.perform(work);
            let _job = self.job();
            if self.working.fetch_sub(1, Ordering::Relaxed) == 1 {
                self.finished.notify_one();
            }
        }
    }

    fn wait(&self, signal: &Condvar, is_over: impl Fn() -> bool) -> MutexGuard<'_, Job> {
        let start = Instant::now();
        while !is_over() && start.elapsed() < SPIN {
            std::hint::spin_loop();
        }
        signal.wait_while(self.job(), |_| !is_over()).unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Shared").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn helpers_work_at_the_same_time_and_outlive_a_panic() {
        let (pool, barrier) = (Pool::new(3), Barrier::new(3));
        let panicking = AssertUnwindSafe(|| pool.run(3, 9, &|task| assert_ne!(task, 5)));
        assert!(panic::catch_unwind(panicking).is_err());
        let leaders = AtomicUsize::new(0);
        for _ in 0..20 {
            pool.run(3, 3, &|_| {
                leaders.fetch_add(barrier.wait().is_leader().into(), Ordering::Relaxed);
            });
        }
        assert_eq!(leaders.into_inner(), 20);
    }

    #[test]
    fn every_task_runs_once_when_callers_compete() {
        let pool = Pool::new(3);
        let call = || {
            for tasks in 0..200 {
                let runs = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
                pool.run(3, tasks, &|task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
                assert!(runs.into_iter().all(|count| count.into_inner() == 1));
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(call))));
    }
}
