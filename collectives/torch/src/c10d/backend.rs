//! A group as PyTorch uses it: forming it, calling it and ending it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use pyo3::Python;
use rankwise_collectives::store::Store;
use rankwise_collectives::{Error, ProcessGroup, SharedBuffer};
use rankwise_settings::group::TIMEOUT;

use super::callbacks::Callbacks;
use super::error::{Fault, Outcome};
use super::step::Step;
use crate::exit;
use crate::group::{self, Closed, Group};
use crate::signals::{self, GroupId};
use crate::sync::lock;

/// PyTorch passes this when its caller has chosen none.
const PYTORCHS_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Debug)]
pub(super) struct Backend {
    pub(super) group: Arc<Group>,
    pub(super) callbacks: Arc<Callbacks>,
    job_ranks: Option<Arc<[usize]>>,
    /// By then all errors have been accounted for.
    pub(super) is_closed: AtomicBool,
    /// That a stream has gone on with bad data.
    pub(super) warning: Once,
    /// How many subgroups have been made of each list of ranks.
    subgroups: Mutex<HashMap<Vec<usize>, u64>>,
}

/// The variable counts unless the caller has chosen a timeout.
fn choose_timeout(requested: Option<Duration>) -> Duration {
    let chosen = requested.filter(|&it| it != PYTORCHS_TIMEOUT);
    // A bad value has been refused with the other options.
    chosen.or_else(|| TIMEOUT.read().time_limit().ok()?).unwrap_or(PYTORCHS_TIMEOUT)
}

impl Backend {
    fn form(
        job_ranks: Option<Arc<[usize]>>,
        form: impl FnOnce() -> Result<ProcessGroup, Error>,
    ) -> Outcome<Arc<Self>> {
        let id = GroupId::new();
        let group =
            signals::interruptible(id, form)?.map_err(|it| Fault::of(it, job_ranks.as_deref()))?;
        let (callbacks, is_closed, subgroups) = Default::default();
        let (group, warning) = (Group::new(id, group), Once::new());
        Ok(Arc::new(Self { group, callbacks, job_ranks, is_closed, warning, subgroups }))
    }

    pub(super) fn join(
        store: &dyn Store,
        (rank, size): (usize, usize),
        job_ranks: Option<&[usize]>,
        timeout: Option<Duration>,
    ) -> Outcome<Arc<Self>> {
        let job_ranks = job_ranks.filter(|it| !it.iter().copied().eq(0..size));
        Self::form(job_ranks.map(Arc::from), || {
            let mut options = group::options()?;
            options.timeout = choose_timeout(timeout);
            options.standing_receives = true;
            if options.address.is_none() {
                options.address = super::gloo::address()?;
            }
            ProcessGroup::from_store(store, rank, size, options)
        })
    }

    pub(super) fn subgroup(
        &self,
        ranks: &[usize],
        timeout: Option<Duration>,
    ) -> Outcome<Arc<Self>> {
        let serial =
            *lock(&self.subgroups).entry(ranks.to_vec()).and_modify(|it| *it += 1).or_insert(1);
        Self::form(self.job_ranks.clone(), || {
            self.group.subgroup_among(ranks, serial, choose_timeout(timeout))
        })
    }

    pub(super) fn fault(&self, error: Error) -> Box<Fault> {
        Fault::of(error, self.job_ranks.as_deref())
    }

    /// Makes a call whose waits heed Ctrl-C.
    #[inline]
    pub(super) fn call<T>(&self, call: impl FnOnce() -> Result<T, Error>) -> Outcome<T> {
        signals::interruptible(self.group.id, call)?.map_err(|error| self.fault(error))
    }

    #[inline]
    pub(super) fn run(
        &self,
        mut steps: impl Iterator<Item = Step>,
        timeout: Option<Duration>,
    ) -> Outcome {
        self.call(|| {
            if timeout.is_none() {
                return steps.try_for_each(|step| step.run(&self.group));
            }
            self.group.set_collective_timeout(timeout)?;
            let result = steps.try_for_each(|step| step.run(&self.group));
            result.and(self.group.set_collective_timeout(None))
        })
    }

    pub(super) fn shared_memory(&self, bytes: usize) -> Outcome<SharedBuffer<u8>> {
        self.call(|| self.group.shared_buffer(bytes))
    }

    /// Fails only if an operation has failed and the program was never told, since an exception
    /// leaves PyTorch's own books half cleared.
    pub(super) fn close(&self) -> Outcome {
        let error = Python::try_attach(exit::current_error).flatten();
        let close = || self.group.close(error.as_deref());
        let is_in_handler = signals::is_reentering(self.group.id);
        let closed =
            if is_in_handler { Ok(close()) } else { signals::interruptible(self.group.id, close) };
        if !is_in_handler && !self.group.unseen.is_inherited() {
            self.callbacks.drain();
        }
        self.is_closed.store(true, Ordering::Relaxed);
        match self.group.interpret(closed?) {
            Closed::WithLoss(error) => return Err(self.fault(error)),
            other => exit::report(other),
        }
        Ok(())
    }

    /// PyTorch has let go of the group. This may be a destructor that holds the GIL.
    pub(super) fn release(&self) {
        // At exit only the status says whether to wait for peers, so it is closed later.
        if !exit::has_begun() {
            exit::report(self.group.interpret(self.group.close(None)));
        }
    }
}
