//! Forming a group, and ending it.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use rankwise_collectives::store::Route;
use rankwise_collectives::{Cause, Error, Failure, Options, ProcessGroup};

use crate::DistBackendError;
use crate::signals::{self, GroupId};
use crate::span::SharedMemory;
use crate::store::TorchStore;

/// What a group and its operations under way have in common.
#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) id: GroupId,
    /// Follows each of the group's errors.
    note: String,
    has_shown_failure: AtomicBool,
}

impl Identity {
    fn new(note: String) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { id, note, has_shown_failure: AtomicBool::new(false) })
    }

    pub(crate) fn exception(&self, error: &Error) -> PyErr {
        self.has_shown_failure.fetch_or(error.failure().is_some(), Ordering::Relaxed);
        // Scripts and people look for this word.
        let timeout = match error.failure().map(Failure::cause) {
            Some(Cause::Late | Cause::Unresponsive | Cause::Stalled) => "the timeout has passed: ",
            _ => "",
        };
        let exception = DistBackendError::new_err(format!("{timeout}{error}{}", self.note));
        // `_finisher.py` tells by this a failure of the group from an error that it survives.
        let mark = |py: Python<'_>| exception.value(py).setattr("_ends_group", true);
        let _unmarked_it_is_raised_again = error.failure().map(|_| Python::attach(mark));
        exception
    }

    fn run<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce() -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        signals::detach(py, self.id, call)?.map_err(|error| self.exception(&error))
    }
}

#[pyclass(frozen, module = "rankwise._native")]
#[derive(Debug)]
pub(crate) struct Group {
    /// `None` once closed. Locked only under the GIL, so a fork never finds it locked.
    open: Mutex<Option<Arc<ProcessGroup>>>,
    pub(crate) identity: Arc<Identity>,
}

impl Group {
    fn form(
        py: Python<'_>,
        note: String,
        form: impl FnOnce() -> Result<ProcessGroup, Error> + Send,
    ) -> PyResult<Self> {
        let identity = Identity::new(note);
        let group = identity.run(py, form)?;
        Ok(Self { open: Mutex::new(Some(Arc::new(group))), identity })
    }

    fn open(&self) -> MutexGuard<'_, Option<Arc<ProcessGroup>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn group(&self) -> PyResult<Arc<ProcessGroup>> {
        self.open().clone().ok_or_else(|| self.identity.exception(&Error::Closed))
    }

    /// Makes a call without the GIL. If another thread closes the group meanwhile, this one ends it.
    pub(crate) fn run<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&ProcessGroup) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let group = self.group()?;
        self.identity.run(py, move || call(&group))
    }
}

#[pymethods]
impl Group {
    #[new]
    fn new(
        store: Bound<'_, PyAny>,
        route: Option<(IpAddr, IpAddr)>,
        rank: usize,
        size: usize,
        timeout: Option<Duration>,
        note: String,
    ) -> PyResult<Self> {
        let (py, route) = (store.py(), route.map(|(local, remote)| Route { local, remote }));
        let store = TorchStore { store: store.unbind(), route };
        Self::form(py, note, || {
            let mut options = Options::from_env()?;
            options.timeout = timeout.unwrap_or(options.timeout);
            options.interrupt = Some(signals::is_interrupted);
            options.standing_receives = true;
            ProcessGroup::from_store(&store, rank, size, options)
        })
    }

    fn subgroup(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        serial: u64,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        let parent = self.group()?;
        Self::form(py, self.identity.note.clone(), move || {
            parent.subgroup_among(&ranks, serial, timeout.unwrap_or(parent.options().timeout))
        })
    }

    fn spans_hosts(&self) -> PyResult<bool> {
        Ok(self.group()?.hosts().len() > 1)
    }

    fn uses_nccl(&self) -> PyResult<bool> {
        Ok(self.group()?.uses_nccl())
    }

    fn timeout(&self) -> PyResult<Duration> {
        Ok(self.group()?.timeout())
    }

    fn set_timeout(&self, timeout: Duration) -> PyResult<()> {
        self.group()?.set_timeout(timeout).map_err(|error| self.identity.exception(&error))
    }

    fn set_collective_timeout(&self, timeout: Option<Duration>) -> PyResult<()> {
        let result = self.group()?.set_collective_timeout(timeout);
        result.map_err(|error| self.identity.exception(&error))
    }

    fn shared_memory(&self, py: Python<'_>, bytes: usize) -> PyResult<SharedMemory> {
        self.run(py, |group| group.shared_buffer(bytes)).map(Into::into)
    }

    /// Spends a place in the order on a call that Python has refused, so that peers notice.
    fn refuse(&self, py: Python<'_>) {
        let no_root = usize::MAX;
        let _the_caller_has_an_error = self.run(py, |group| {
            group.start_broadcast(Vec::<u8>::new(), no_root).dismiss();
            Ok(())
        });
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        self.identity.has_shown_failure.store(true, Ordering::Relaxed);
        if let Ok(group) = self.group() {
            py.detach(move || group.abort(reason));
        }
    }

    /// Returns the text of a failure that no call has raised.
    fn close(&self, py: Python<'_>) -> PyResult<Option<String>> {
        if signals::is_reentering(self.identity.id) {
            self.abort(py, "a signal handler destroyed it");
        }
        let Some(group) = self.open().take().and_then(Arc::into_inner) else { return Ok(None) };
        let error = signals::detach(py, self.identity.id, || group.close())?.err();
        let is_news = !self.identity.has_shown_failure.load(Ordering::Relaxed);
        Ok(error.filter(|error| is_news && error.failure().is_some()).map(|it| it.to_string()))
    }
}
