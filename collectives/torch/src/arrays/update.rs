//! The all-reduce that calls a Python function to update the weights on its way.

use std::cell::Cell;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyByteArray;
use rankwise_collectives::{DType, Dynamic, Error, Piece, ProcessGroup, UpdateError};

use super::arguments::Op;
use super::collectives::{Call, job};
use super::errors::{refusal, type_name};
use super::job::Job;
use super::memory::Access;
use crate::lock;

/// Whether Python is ending. It stops a thread that is in an update by then, with the group's lock.
static IS_ENDING: RwLock<bool> = RwLock::new(false);

thread_local! {
    /// Whether this is the thread that ends Python, whose exit handlers may go on with updates.
    static ENDS_PYTHON: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let handler = wrap_pyfunction!(await_updates, module)?;
    module.py().import("atexit")?.call_method1("register", (handler, std::process::id())).map(drop)
}

#[pyfunction]
fn await_updates(py: Python<'_>, process: u32) {
    ENDS_PYTHON.set(true);
    py.detach(|| {
        // A forked child may have inherited the lock from a thread that it doesn't have.
        let is_forked = process != std::process::id();
        let guard = if is_forked { IS_ENDING.try_write().ok() } else { IS_ENDING.write().ok() };
        guard.into_iter().for_each(|mut is_ending| *is_ending = true);
    });
}

struct Update {
    function: Py<PyAny>,
    dtypes: [DType; 2],
    raised: Arc<Mutex<Option<PyErr>>>,
}

impl Update {
    fn run(&self, piece: Piece<'_, Dynamic, Dynamic>) -> Result<(), UpdateError> {
        let is_ending = IS_ENDING.read().unwrap_or_else(PoisonError::into_inner);
        let call = |py: Python<'_>| {
            self.call(py, piece).map_err(|error| {
                let text = error.to_string();
                *lock(&self.raised) = Some(error);
                text
            })
        };
        let called = (!*is_ending || ENDS_PYTHON.get()).then(|| Python::try_attach(call));
        Ok(called.flatten().ok_or("Python has ended")??)
    }

    /// The function gets copies, since it may keep what it is given.
    fn call(&self, py: Python<'_>, piece: Piece<'_, Dynamic, Dynamic>) -> PyResult<()> {
        static APPLY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let places = [piece.range(), piece.range_in_shard()].map(|it| (it.start, it.end));
        let (gradients, weights) = piece.into_bytes();
        let copies = [gradients, weights].map(|bytes| PyByteArray::new(py, bytes));
        let arguments = (&self.function, &copies, self.dtypes.map(|it| it.to_string()), places);
        APPLY.import(py, "rankwise._numpy", "apply_update")?.call1(arguments)?;
        let updated = copies[1].to_vec();
        if updated.len() != weights.len() {
            return Err(refusal("the update has resized its weights"));
        }
        weights.copy_from_slice(&updated);
        Ok(())
    }
}

/// Gives the program the update's own exception, in place of the group's failure.
struct Reraising<J> {
    job: J,
    raised: Arc<Mutex<Option<PyErr>>>,
}

impl<J: Job> Job for Reraising<J> {
    fn bytes(&self) -> usize {
        self.job.bytes()
    }

    fn is_compound(&self) -> bool {
        self.job.is_compound()
    }

    fn run(&mut self, group: &ProcessGroup) -> Result<(), Error> {
        self.job.run(group)
    }

    fn conclude(self, py: Python<'_>, ended: PyResult<()>) -> PyResult<Py<PyAny>> {
        let raised = lock(&self.raised).take();
        raised.map_or(ended, Err).map(|()| py.None())
    }
}

impl Call {
    pub(super) fn all_reduce_update(
        &mut self,
        gradients: &Bound<'_, PyAny>,
        weights: &Bound<'_, PyAny>,
        op: Op,
        update: &Bound<'_, PyAny>,
    ) -> PyResult<impl Job + use<>> {
        let gradients = self.holds.take(gradients, "the array of gradients", Access::Read)?;
        let weights = self.holds.take(weights, "the array of weights", Access::Write)?;
        let op = op.get("op")?;
        if gradients.lanes() > 1 || weights.lanes() > 1 {
            return Err(refusal("an update cannot take complex numbers; view them as floats"));
        } else if !update.is_callable() {
            return Err(refusal(format_args!(
                "update must be callable, not {}",
                type_name(update)
            )));
        }
        let (dtypes, raised) = ([gradients.dtype(), weights.dtype()], Arc::default());
        let update =
            Update { function: update.clone().unbind(), dtypes, raised: Arc::clone(&raised) };
        let job = job(gradients, weights, move |group, gradients, weights| {
            group.all_reduce_update(gradients, weights, op, |piece| update.run(piece))
        })?;
        Ok(Reraising { job, raised })
    }
}
