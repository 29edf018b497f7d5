//! A group as a Python program holds it, whether for tensors or for arrays.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rankwise_collectives::{Cause, Error, Options, ProcessGroup, Work};

use crate::signals::{self, GroupId};
use crate::{exit, lock};

/// How many failures have been raised in this process. One tends to take several groups with it.
static FAILURES_SHOWN: AtomicU64 = AtomicU64::new(0);

/// The options from the variables, with waits that Ctrl-C can end.
pub(crate) fn options() -> Result<Options, Error> {
    let mut options = Options::from_env()?;
    options.interrupt = Some(signals::is_interrupted);
    Ok(options)
}

/// What an exception's `cause` holds.
pub(crate) fn cause_name(cause: Cause) -> &'static str {
    match cause {
        Cause::Died => "died",
        Cause::Left => "left",
        Cause::Unresponsive => "unresponsive",
        Cause::Late => "late",
        Cause::Stalled => "stalled",
        Cause::Mismatch => "mismatch",
        Cause::Aborted => "aborted",
        Cause::NotFinite => "not_finite",
        Cause::Disconnected => "disconnected",
        _ => "unknown",
    }
}

/// Notes that the program is being given `error`, or has caused it.
pub(crate) fn note_shown(error: &Error) {
    if error.failure().is_some() {
        note_failure_shown();
    }
}

pub(crate) fn note_failure_shown() {
    FAILURES_SHOWN.fetch_add(1, Ordering::Relaxed);
}

/// What closing a group has brought to light.
#[derive(Debug)]
pub(crate) enum Closed {
    /// Nothing, or nothing new.
    Well,
    /// The group had failed, but all of this rank's operations succeeded.
    AfterFailure(Error),
    /// An operation failed, and the program was never told.
    WithLoss(Error),
}

/// An operation other than a task, whose outcome the program may never ask for.
pub(crate) trait Tracked: Debug + Send + Sync {
    /// Tells its group if it has failed.
    fn account(&self);
}

/// If it is still open when the process exits, it is closed then.
#[derive(Debug)]
pub(crate) struct Group {
    inner: Arc<ProcessGroup>,
    pub(crate) id: GroupId,
    /// These can't explain a failure of this group, which was sound after them.
    failures_shown_before: AtomicU64,
    tracked: Mutex<BTreeMap<u64, Weak<dyn Tracked>>>,
    has_lost_work: Arc<AtomicBool>,
    /// The errors that the binding has looked at and the program has not, by their operation.
    pub(crate) unseen_refusals: Mutex<BTreeMap<u64, Error>>,
}

impl Group {
    pub(crate) fn new(id: GroupId, inner: ProcessGroup) -> Arc<Self> {
        let group = Arc::new(Self {
            inner: Arc::new(inner),
            id,
            failures_shown_before: FAILURES_SHOWN.load(Ordering::Relaxed).into(),
            tracked: Mutex::default(),
            has_lost_work: Arc::default(),
            unseen_refusals: Mutex::default(),
        });
        exit::keep(&group);
        group
    }

    /// [`ProcessGroup::start_task`], noting if it fails.
    pub(crate) fn start_task<B: Send + 'static>(
        &self,
        buffers: B,
        bytes: usize,
        mut task: impl FnMut(&ProcessGroup, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        self.note_start();
        let has_lost_work = self.has_lost_work.clone();
        self.inner.start_task(buffers, bytes, move |group, buffers| {
            task(group, buffers).inspect_err(|error| {
                has_lost_work.fetch_or(error.failure().is_some(), Ordering::Relaxed);
            })
        })
    }

    /// A program that goes on with a sound group has got over the failures of others.
    pub(crate) fn note_start(&self) {
        let shown = FAILURES_SHOWN.load(Ordering::Relaxed);
        if shown != self.failures_shown_before.load(Ordering::Relaxed)
            && self.inner.error().is_none()
        {
            self.failures_shown_before.fetch_max(shown, Ordering::Relaxed);
        }
    }

    pub(crate) fn track(&self, serial: u64, operation: Weak<dyn Tracked>) {
        lock(&self.tracked).insert(serial, operation);
    }

    pub(crate) fn untrack(&self, serial: u64) {
        lock(&self.tracked).remove(&serial);
    }

    /// Notes that the group's failure has cost an operation other than a task.
    pub(crate) fn note_lost_work(&self) {
        self.has_lost_work.store(true, Ordering::Relaxed);
    }

    /// Spends a place in the order on a call that the binding has refused, so that peers notice.
    pub(crate) fn refuse(&self) {
        let no_root = usize::MAX;
        self.inner.start_broadcast(Vec::<u8>::new(), no_root).dismiss();
    }

    pub(crate) fn abort(&self, reason: &str) {
        self.inner.abort(reason);
        self.inner.error().iter().for_each(note_shown);
    }

    /// Closes it. If the program is ending with `error`, the wait for peers is short.
    ///
    /// A signal handler may call this for the group that it has interrupted.
    pub(crate) fn close(self: &Arc<Self>, error: Option<&str>) -> Result<(), Error> {
        if signals::is_reentering(self.id) {
            // The interrupted call may hold the group's lock. It ends with this error.
            self.abort("a signal handler destroyed it");
            return Ok(());
        }
        let closed = exit::hurry(self, error, || self.inner.close_shared());
        exit::forget(self);
        closed
    }

    /// Says what the result of [`close`](Self::close) means to the program.
    pub(crate) fn judge(&self, closed: Result<(), Error>) -> Closed {
        // A forked child doesn't answer for its parent's operations.
        if matches!(closed, Err(Error::Forked)) {
            return Closed::Well;
        }
        let tracked = std::mem::take(&mut *lock(&self.tracked));
        tracked.values().filter_map(Weak::upgrade).for_each(|it| it.account());
        let is_known = FAILURES_SHOWN.load(Ordering::Relaxed)
            > self.failures_shown_before.load(Ordering::Relaxed);
        let unseen = std::mem::take(&mut *lock(&self.unseen_refusals)).into_values().next();
        match unseen.map_or(closed, Err) {
            Ok(()) => Closed::Well,
            Err(Error::Failed(_)) if is_known => Closed::Well,
            Err(error @ Error::Failed(_)) if !self.has_lost_work.load(Ordering::Relaxed) => {
                Closed::AfterFailure(error)
            }
            Err(error) => Closed::WithLoss(error),
        }
    }
}

impl Deref for Group {
    type Target = ProcessGroup;

    fn deref(&self) -> &ProcessGroup {
        &self.inner
    }
}
