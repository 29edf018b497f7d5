//! The all-reduce that calls a Python function to update the weights on its way.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyByteArray;
use rankwise_collectives::{DType, Dynamic, Error, Piece, ProcessGroup, UpdateError};

use super::arguments::{Compress, Op};
use super::collectives::{Call, job};
use super::errors::{refusal, type_name};
use super::job::Job;
use super::memory::Access;
use crate::exit::{self, Delay};
use crate::sync::lock;

struct Update {
    function: Py<PyAny>,
    dtypes: [DType; 2],
    raised: Arc<Mutex<Option<PyErr>>>,
}

impl Update {
    fn run(&self, piece: Piece<'_, Dynamic, Dynamic>) -> Result<(), UpdateError> {
        // An ending Python would stop any thread but the main one here, with the group's lock.
        let _delay = Delay::for_callback();
        let may_call = !exit::has_begun() || rustix::thread::gettid() == rustix::process::getpid();
        let call = |py: Python<'_>| {
            self.call(py, piece).map_err(|error| {
                let text = error.to_string();
                *lock(&self.raised) = Some(error);
                text
            })
        };
        let called = may_call.then(|| Python::try_attach(call));
        Ok(called.flatten().ok_or("Python has ended")??)
    }

    /// The function gets copies, since it may keep what it is given.
    fn call(&self, py: Python<'_>, piece: Piece<'_, Dynamic, Dynamic>) -> PyResult<()> {
        static APPLY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let places = [piece.range(), piece.range_in_shard()].map(|it| (it.start, it.end));
        let (gradients, weights) = piece.into_bytes();
        let copies = [gradients, weights].map(|bytes| PyByteArray::new(py, bytes));
        let arguments = (&self.function, &copies, self.dtypes.map(DType::long_name), places);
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
        compress: Compress,
        residual: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<impl Job + use<>> {
        let gradients = self.holds.take(gradients, "the array of gradients", Access::Read)?;
        let weights = self.holds.take(weights, "the array of weights", Access::Write)?;
        let op = op.get("op")?;
        if !update.is_callable() {
            return Err(refusal(format_args!(
                "update must be callable, not {}",
                type_name(update)
            )));
        }
        let (dtypes, raised) = ([gradients.dtype(), weights.dtype()], Arc::default());
        let update =
            Update { function: update.clone().unbind(), dtypes, raised: Arc::clone(&raised) };
        let summed = self.summed(Some(&gradients), weights, compress, residual)?;
        let job = job(gradients, summed, move |group, gradients, summed| {
            let update = |piece: Piece<'_, _, _>| update.run(piece);
            summed.lend(|weights, lossy| match lossy {
                None => group.all_reduce_update(gradients, weights, op, update),
                Some((form, residual)) => group
                    .all_reduce_update_compressed(gradients, weights, op, form, residual, update),
            })
        })?;
        Ok(Reraising { job, raised })
    }
}
