//! A group as PyTorch uses it: forming it, calling it and ending it.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pyo3::Python;
use rankwise_collectives::store::Store;
use rankwise_collectives::{Error, Options, ProcessGroup, SharedBuffer};
use rankwise_settings::group::TIMEOUT;

use super::callbacks::Callbacks;
use super::error::{Fault, Outcome};
use super::numbering::Numbering;
use super::serials;
use super::step::Step;
use crate::exit;
use crate::group::{self, Closed, Group};
use crate::signals::{self, GroupId};

/// PyTorch passes this when its caller has chosen none.
const PYTORCHS_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Debug)]
pub(super) struct Backend {
    pub(super) group: Arc<Group>,
    pub(super) callbacks: Arc<Callbacks>,
    numbering: Numbering,
    /// The group before any shrinking, from which every later one is made. A death during a shrink
    /// may fail it on some ranks only, and they must still meet the others in the next.
    origin: Option<Arc<ProcessGroup>>,
    /// Whether the group ends with it.
    is_owner: AtomicBool,
    /// By then all errors have been accounted for.
    pub(super) is_closed: AtomicBool,
}

/// The variable counts unless the caller has chosen a timeout.
fn choose_timeout(requested: Option<Duration>) -> Duration {
    let chosen = requested.filter(|&it| it != PYTORCHS_TIMEOUT);
    // A bad value has been refused with the other options.
    chosen.or_else(|| TIMEOUT.read().time_limit().ok()?).unwrap_or(PYTORCHS_TIMEOUT)
}

fn options(timeout: Duration) -> Result<Options, Error> {
    let mut options = group::options()?;
    options.timeout = timeout;
    options.standing_receives = true;
    options.thread_pool = crate::openmp::pool();
    if options.address.is_none() {
        options.address = super::gloo::address()?;
    }
    Ok(options)
}

impl Backend {
    fn new(group: Arc<Group>, numbering: Numbering, is_owner: bool) -> Self {
        let (callbacks, is_closed) = Default::default();
        Self { group, callbacks, numbering, origin: None, is_owner: is_owner.into(), is_closed }
    }

    /// Errors on the way name ranks by `numbering`.
    fn form(
        numbering: &Numbering,
        form: impl FnOnce() -> Result<ProcessGroup, Error>,
    ) -> Outcome<Arc<Group>> {
        let id = GroupId::new();
        let group = signals::interruptible(id, form)?.map_err(|it| Fault::of(it, numbering))?;
        Ok(Group::new(id, group))
    }

    /// For a default group that somebody else closes.
    pub(super) fn borrow(group: Arc<ProcessGroup>) -> Arc<Self> {
        let numbering = Numbering::of_default(group.world_ranks());
        Self::new(Group::borrowed(group), numbering, false).into()
    }

    pub(super) fn join(
        store: &dyn Store,
        (rank, size): (usize, usize),
        job_ranks: &[usize],
        timeout: Option<Duration>,
    ) -> Outcome<Arc<Self>> {
        let numbering = Numbering::within(job_ranks);
        let group = Self::form(&numbering, || {
            ProcessGroup::from_store(store, rank, size, options(choose_timeout(timeout))?)
        })?;
        Ok(Self::new(group, numbering, true).into())
    }

    /// [`join`](Self::join) for ranks that different launchers may have started.
    pub(super) fn join_apart(
        store: &dyn Store,
        (rank, size): (usize, usize),
        patience: Option<Duration>,
        timeout: Option<Duration>,
    ) -> Outcome<Arc<Self>> {
        let timeout = choose_timeout(timeout);
        let group = Self::form(&Numbering::Same, || {
            let mut options = options(patience.unwrap_or(timeout))?;
            // In place of each launcher's own name. The store's prefix tells such groups apart.
            options.job = Some("reconfigured".into());
            let group = ProcessGroup::from_store(store, rank, size, options)?;
            group.set_timeout(timeout).map(|()| group)
        })?;
        Ok(Self::new(group, Numbering::Same, true).into())
    }

    /// `ranks` are those of `parent`.
    fn derive(
        &self,
        parent: &Arc<ProcessGroup>,
        ranks: &[usize],
        timeout: Option<Duration>,
    ) -> Outcome<Arc<Group>> {
        let serial = serials::next(parent, ranks);
        Self::form(&self.numbering, || {
            parent.subgroup_among(ranks, serial, choose_timeout(timeout))
        })
    }

    pub(super) fn subgroup(
        &self,
        ranks: &[usize],
        timeout: Option<Duration>,
    ) -> Outcome<Arc<Self>> {
        let group = self.derive(self.group.shared(), ranks, timeout)?;
        Ok(Self::new(group, self.numbering.clone(), true).into())
    }

    /// A group of the same ranks, with an order of its own.
    pub(super) fn twin(&self) -> Outcome<Arc<Self>> {
        let is_closed = self.is_closed.load(Ordering::Relaxed);
        let form = || match is_closed {
            true => Err(self.group.error().unwrap_or(Error::Closed)),
            false => self.group.twin(),
        };
        Ok(Self::new(Self::form(&self.numbering, form)?, self.numbering.clone(), true).into())
    }

    /// A group of `ranks`, which rise. If this `is_default`, the job's ranks are numbered anew.
    pub(super) fn shrink(
        &self,
        ranks: &[usize],
        timeout: Option<Duration>,
        is_default: bool,
    ) -> Outcome<Arc<Self>> {
        let origin = self.origin.as_ref().unwrap_or(self.group.shared());
        let staying: HashSet<_> =
            ranks.iter().filter_map(|&rank| self.group.world_ranks().get(rank)).collect();
        let stays = |&rank: &usize| staying.contains(&origin.world_ranks()[rank]);
        let ranks: Vec<_> = (0..origin.size()).filter(stays).collect();
        let group = self.derive(origin, &ranks, timeout)?;
        let numbering = match is_default {
            true => Numbering::of_default(group.world_ranks()),
            false => self.numbering.clone(),
        };
        Ok(Self { origin: Some(origin.clone()), ..Self::new(group, numbering, true) }.into())
    }

    /// From now on the group outlives this backend, at most until the process exits.
    pub(super) fn disown(&self) {
        self.is_owner.store(false, Ordering::Relaxed);
    }

    /// Leaves the closing to the caller, even at exit.
    pub(super) fn hand_over(&self) -> Arc<ProcessGroup> {
        self.disown();
        self.group.unlist();
        self.group.shared().clone()
    }

    pub(super) fn fault(&self, error: Error) -> Box<Fault> {
        Fault::of(error, &self.numbering).in_group(self.group.shared())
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
        match self.end(error.as_deref())? {
            Closed::WithLoss(error) => return Err(self.fault(error)),
            other => exit::report(other),
        }
        Ok(())
    }

    /// Closes it for a program that goes on in another group, and so needs no news of this one.
    pub(super) fn leave(&self, reason: &str) -> Outcome {
        self.end(Some(reason)).map(drop)
    }

    fn end(&self, error: Option<&str>) -> Outcome<Closed> {
        if !self.is_owner.load(Ordering::Relaxed) {
            self.is_closed.store(true, Ordering::Relaxed);
            return Ok(Closed::Well);
        }
        let close = || self.group.close(error);
        let is_in_handler = signals::is_reentering(self.group.id);
        let closed =
            if is_in_handler { Ok(close()) } else { signals::interruptible(self.group.id, close) };
        if !is_in_handler && !self.group.unseen.is_inherited() {
            self.callbacks.drain();
        }
        self.is_closed.store(true, Ordering::Relaxed);
        Ok(self.group.interpret(closed?))
    }

    /// PyTorch has let go of the group. This may be a destructor that holds the GIL.
    pub(super) fn release(&self) {
        // At exit only the status says whether to wait for peers, so it is closed later.
        if self.is_owner.load(Ordering::Relaxed) && !exit::has_begun() {
            exit::report(self.group.interpret(self.group.close(None)));
        }
    }
}
