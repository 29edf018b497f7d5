//! Ranks as threads of one process, for unit tests that need a group and no launcher.
//!
//! The ranks are real: they connect over loopback and shared memory, as processes on one host do.
//!
//! ```
//! use std::time::Duration;
//!
//! use rankwise_collectives::{Options, ReduceOp, testing};
//!
//! let sums = testing::run(3, &Options::default(), |group| {
//!     if group.rank() == 1 {
//!         testing::kill(&group);
//!         return None;
//!     }
//!     let error = group.barrier().unwrap_err();
//!     assert_eq!(error.failure().unwrap().ranks(), [1]);
//!
//!     let survivors = group.shrink(Duration::from_secs(60)).unwrap();
//!     let mut sum = [group.rank() as u32 + 10];
//!     survivors.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
//!     Some(sum[0])
//! });
//! assert_eq!(sums, [Some(22), None, Some(22)]);
//! ```

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread;

use crate::job::Job;
use crate::store::MemoryStore;
use crate::{Options, ProcessGroup, lock};

/// Every rank that [`run`] has started, so that a kill can find the others of its job.
static RANKS: Mutex<Vec<Weak<Job>>> = Mutex::new(Vec::new());

/// Forms a group of `size` ranks, runs `body` on a thread for each, and returns their results in
/// rank order. The group is whole before any `body` starts.
///
/// The ranks share this process's file descriptors, so it raises their soft limit.
///
/// # Panics
///
/// If the group cannot be formed, or with the first panic of any rank. That rank's groups fail,
/// which releases the ranks that wait on them, but not one that waits on something else, such as a
/// [`Barrier`](std::sync::Barrier). To tell which panic came first, this adds a panic hook in front
/// of the one that is set.
#[track_caller]
pub fn run<T: Send>(
    size: usize,
    options: &Options,
    body: impl Fn(ProcessGroup) -> T + Sync,
) -> Vec<T> {
    assert!(size > 0, "a group needs a rank");
    rankwise_transport::raise_descriptor_limit();
    let store = MemoryStore::new();
    let join = |rank| ProcessGroup::from_store(&store, rank, size, options.clone());
    let groups = match Result::<Vec<_>, _>::from_iter(on_threads(0..size, join)) {
        Ok(groups) => groups,
        Err(error) => panic!("cannot form a group of {size}: {error}"),
    };
    let mut ranks = lock(&RANKS);
    ranks.retain(|job| job.strong_count() > 0);
    ranks.extend(groups.iter().map(|group| Arc::downgrade(&group.job)));
    drop(ranks);

    number_panics();
    let mut outcomes = on_threads(groups, |group| {
        let job = Arc::downgrade(&group.job);
        panic::catch_unwind(AssertUnwindSafe(|| body(group))).map_err(|panic| {
            let number = LAST_PANIC.take().unwrap_or_else(next_number);
            // Unwinding aborts only the groups that it drops.
            job.upgrade().inspect(|job| end(job));
            (number, panic)
        })
    });
    // The sort is stable, and puts the first panic before any result.
    outcomes.sort_by_key(|outcome| outcome.as_ref().err().map_or(u64::MAX, |(number, _)| *number));
    let unwrap = |outcome: Result<T, _>| outcome.unwrap_or_else(|(_, it)| panic::resume_unwind(it));
    outcomes.into_iter().map(unwrap).collect()
}

/// Kills the rank that `group` belongs to, as `kill -9` would its process. Any thread may call it.
///
/// The rank's sockets close with no farewell, so the others see [`Cause::Died`](crate::Cause::Died)
/// and may [`shrink`](ProcessGroup::shrink). Its thread runs on, but every operation of all its
/// groups fails. No rank of [`run`] reports the death as an unseen failure.
///
/// As with a real death, the others may fail in an operation that the killed rank had finished.
pub fn kill(group: &ProcessGroup) {
    end(&group.job);
}

fn end(job: &Job) {
    let (rank, size) = (job.mesh.control().rank(), job.mesh.control().members().len());
    let ranks = Vec::from_iter(lock(&RANKS).iter().filter_map(Weak::upgrade));
    for other in ranks.into_iter().filter(|other| other.name == job.name) {
        other.errors.excuse(rank..rank + 1);
    }
    job.errors.excuse(0..size);
    // First, so that nothing of what follows is heard.
    job.mesh.sever();
    job.registry.die();
}

fn on_threads<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    // A test's harness shows the name of a thread that panics.
    let test = thread::current().name().map_or(String::new(), |name| format!("{name}, "));
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().enumerate().map(|(rank, item)| {
            let thread = thread::Builder::new().name(format!("{test}rank {rank}"));
            thread.spawn_scoped(scope, || body(item)).expect("cannot start a rank's thread")
        }));
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|result| result.unwrap_or_else(|it| panic::resume_unwind(it))).collect()
    })
}

thread_local! {
    /// The number of this thread's latest panic, among all of the process.
    static LAST_PANIC: Cell<Option<u64>> = const { Cell::new(None) };
}

fn next_number() -> u64 {
    static PANICS: AtomicU64 = AtomicU64::new(0);
    PANICS.fetch_add(1, Ordering::Relaxed)
}

/// Unwinding fails the other ranks, whose panics may be caught before the one that caused them.
/// Only a hook runs early enough to tell which came first.
fn number_panics() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            LAST_PANIC.set(Some(next_number()));
            earlier(panic);
        }));
    });
}
