//! What a `ProcessGroup`'s methods have in common: the group, and how to call it.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use rankwise_collectives::{Error, ProcessGroup};

use super::errors::exception;
use crate::group::Group;
use crate::signals;
use crate::sync::lock;

/// Groups that the program has dropped. Closing one may wait for peers, which a destructor must
/// not, so that is left until the next group forms or the process exits.
pub(super) static DROPPED: Mutex<Vec<Arc<Group>>> = Mutex::new(Vec::new());

/// The operations of a `ProcessGroup`.
#[pyclass(frozen, subclass, module = "rankwise._native")]
#[derive(Debug)]
pub(crate) struct Operations {
    pub(super) group: Arc<Group>,
}

impl Operations {
    /// Makes a call without the GIL.
    #[inline]
    pub(super) fn detach<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce() -> T + Send,
    ) -> PyResult<T> {
        signals::detach(py, self.group.id, call).inspect_err(|_| {
            // A signal handler's exception is all that the program needs to hear of the abort.
            self.group.error().iter().for_each(crate::group::note_shown);
        })
    }

    /// Makes a call of the library without the GIL.
    #[inline]
    pub(super) fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&ProcessGroup) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        self.detach(py, || call(&self.group))?.map_err(|error| exception(py, &error))
    }

    /// Passes on a collective's arguments. If they are refused, the call still takes its place.
    #[inline]
    pub(super) fn admit<T>(&self, py: Python<'_>, arguments: PyResult<T>) -> PyResult<T> {
        arguments.or_else(|refusal| self.detach(py, || self.group.refuse()).and(Err(refusal)))
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        if self.group.is_listed() {
            lock(&DROPPED).push(self.group.clone());
        }
    }
}
