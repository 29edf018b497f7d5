//! A collective whose arguments have been taken, and the two ways to run one.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use rankwise_collectives::{Error, ProcessGroup, Work};

use super::errors::exception;
use super::memory::Holds;
use super::operations::Operations;
use super::work::{PyWork, Started};
use crate::sync::lock;

pub(super) trait Job: Send + 'static {
    /// Roughly how much it moves.
    fn bytes(&self) -> usize;

    /// Whether it is more than one call of the library, and so has to run as a task to keep its
    /// place among other threads' calls and behind those that were started.
    fn is_compound(&self) -> bool;

    /// Runs without the GIL.
    fn run(&mut self, group: &ProcessGroup) -> Result<(), Error>;

    /// What the program gets, given how it has ended.
    #[inline]
    fn conclude(self, py: Python<'_>, ended: PyResult<()>) -> PyResult<Py<PyAny>>
    where
        Self: Sized,
    {
        ended.map(|()| py.None())
    }
}

/// The task owns this too, so that the arrays outlast a dropped handle.
struct Queued<J> {
    job: Mutex<Option<J>>,
    holds: Py<Holds>,
}

struct Task<J> {
    work: Work<Arc<Queued<J>>>,
    queued: Arc<Queued<J>>,
}

impl<J: Job> Started for Task<J> {
    fn is_completed(&self) -> bool {
        self.work.is_completed()
    }

    fn wait(&self, limit: Option<std::time::Duration>) -> bool {
        self.work.wait_completed(limit)
    }

    fn conclude(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let error = self.work.error();
        if let Some(error @ Error::Forked) = &error {
            return Err(exception(py, error));
        }
        let job = lock(&self.queued.job).take();
        Holds::release(self.queued.holds.bind(py));
        let ended = error.map_or(Ok(()), |error| Err(exception(py, &error)));
        match job {
            Some(job) => job.conclude(py, ended),
            None => ended.map(|()| py.None()),
        }
    }
}

impl Operations {
    #[inline]
    pub(super) fn run(
        &self,
        py: Python<'_>,
        job: PyResult<impl Job>,
        holds: Holds,
    ) -> PyResult<Py<PyAny>> {
        let mut job = self.admit(py, job)?;
        if job.is_compound() {
            return self.run_as_task(py, job, holds);
        }
        let ended = self.call(py, |group| job.run(group));
        job.conclude(py, ended)
    }

    fn run_as_task(&self, py: Python<'_>, job: impl Job, holds: Holds) -> PyResult<Py<PyAny>> {
        // No size is given, since waking the group's thread would only delay this one.
        let task = self.queue(py, job, holds, 0)?;
        let waited = self.detach(py, || task.wait(None));
        let outcome = task.conclude(py);
        waited.and(outcome)
    }

    pub(super) fn start(
        this: &Bound<'_, Self>,
        job: PyResult<impl Job>,
        holds: Holds,
    ) -> PyResult<PyWork> {
        let job = this.get().admit(this.py(), job)?;
        let bytes = job.bytes();
        Ok(PyWork::new(this, this.get().queue(this.py(), job, holds, bytes)?))
    }

    fn queue<J: Job>(
        &self,
        py: Python<'_>,
        job: J,
        holds: Holds,
        bytes: usize,
    ) -> PyResult<Task<J>> {
        let holds = self.admit(py, Py::new(py, holds))?;
        let queued = Arc::new(Queued { job: Mutex::new(Some(job)), holds });
        let run = |group: &ProcessGroup, queued: &mut Arc<Queued<J>>| {
            lock(&queued.job).as_mut().map_or(Err(Error::Closed), |job| job.run(group))
        };
        let work = self.detach(py, || self.group.start_task(queued.clone(), bytes, run))?;
        Ok(Task { work, queued })
    }
}
