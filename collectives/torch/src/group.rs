//! A group as a Python program holds it, whether for tensors or for arrays.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{process, thread};

use pyo3::prelude::*;
use rankwise_collectives::{Cause, Error, Options, ProcessGroup, Work};

use crate::signals::{self, GroupId};
use crate::sync::lock;
use crate::unseen::Unseen;

/// How long a rank that ends with an error waits for its operations.
pub(crate) const GRACE: Duration = Duration::from_secs(2);

static OPEN: Mutex<Vec<Arc<Group>>> = Mutex::new(Vec::new());
/// How many failures have been raised in this process. One tends to take several groups with it.
static FAILURES_SHOWN: AtomicU64 = AtomicU64::new(0);

pub(crate) fn all_open() -> Vec<Arc<Group>> {
    lock(&OPEN).clone()
}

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
        Cause::Tampered => "tampered",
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

/// If it is still open when the process exits, it is closed then, unless it is borrowed.
#[derive(Debug)]
pub(crate) struct Group {
    inner: Arc<ProcessGroup>,
    pub(crate) id: GroupId,
    /// These can't explain a failure of this group, which was sound after them.
    failures_shown_before: AtomicU64,
    pub(crate) unseen: Arc<Unseen>,
    /// Whether it is in [`OPEN`].
    is_listed: AtomicBool,
}

impl Group {
    fn around(id: GroupId, inner: Arc<ProcessGroup>, is_listed: bool) -> Arc<Self> {
        Arc::new(Self {
            inner,
            id,
            failures_shown_before: FAILURES_SHOWN.load(Ordering::Relaxed).into(),
            unseen: Unseen::new(),
            is_listed: is_listed.into(),
        })
    }

    /// One that somebody else closes.
    pub(crate) fn borrowed(inner: Arc<ProcessGroup>) -> Arc<Self> {
        Self::around(GroupId::of(&inner), inner, false)
    }

    pub(crate) fn new(id: GroupId, inner: ProcessGroup) -> Arc<Self> {
        let group = Self::around(id, Arc::new(inner), true);
        lock(&OPEN).push(group.clone());
        Python::try_attach(|py| {
            let watch =
                |it: Bound<'_, PyModule>| it.call_method1("watch", (process::id(),)).map(drop);
            if let Err(error) = py.import("rankwise._forked").and_then(watch) {
                error.write_unraisable(py, None);
            }
        });
        group
    }

    pub(crate) fn shared(&self) -> &Arc<ProcessGroup> {
        &self.inner
    }

    /// Whether it will be closed at exit, if not before.
    pub(crate) fn is_listed(&self) -> bool {
        self.is_listed.load(Ordering::Relaxed)
    }

    pub(crate) fn unlist(self: &Arc<Self>) {
        self.is_listed.store(false, Ordering::Relaxed);
        lock(&OPEN).retain(|it| !Arc::ptr_eq(it, self));
    }

    /// [`ProcessGroup::start_task`], noting if it fails.
    pub(crate) fn start_task<B: Send + 'static>(
        &self,
        buffers: B,
        bytes: usize,
        mut task: impl FnMut(&ProcessGroup, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        self.note_start();
        let unseen = self.unseen.clone();
        self.inner.start_task(buffers, bytes, move |group, buffers| {
            task(group, buffers).inspect_err(|error| {
                if error.failure().is_some() {
                    unseen.note_loss();
                }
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
        let closed = match error {
            Some(error) => self.close_or_abort(error),
            None => self.inner.close_shared(),
        };
        self.unlist();
        closed
    }

    /// If closing takes long, the group fails with `error`.
    fn close_or_abort(&self, error: &str) -> Result<(), Error> {
        let abort = || self.abort(error);
        thread::scope(|scope| {
            let (_until_closed, closed) = mpsc::channel::<()>();
            let watch = move || {
                if closed.recv_timeout(GRACE) == Err(RecvTimeoutError::Timeout) {
                    abort();
                }
            };
            if thread::Builder::new().spawn_scoped(scope, watch).is_err() {
                abort();
            }
            self.inner.close_shared()
        })
    }

    /// Says what the result of [`close`](Self::close) means to the program.
    pub(crate) fn interpret(&self, closed: Result<(), Error>) -> Closed {
        // A forked child doesn't answer for its parent's operations.
        if matches!(closed, Err(Error::Forked)) {
            return Closed::Well;
        }
        let refusal = self.unseen.settle();
        let is_known = FAILURES_SHOWN.load(Ordering::Relaxed)
            > self.failures_shown_before.load(Ordering::Relaxed);
        let has_loss = self.unseen.has_loss() || self.inner.has_spoiled_a_stream();
        match refusal.map_or(closed, Err) {
            Ok(()) => Closed::Well,
            Err(Error::Failed(_)) if is_known => Closed::Well,
            Err(error @ Error::Failed(_)) if !has_loss => Closed::AfterFailure(error),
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
