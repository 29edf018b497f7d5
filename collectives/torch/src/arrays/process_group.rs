//! `rankwise.ProcessGroup`: forming a group, asking about it, and ending it.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pyo3::exceptions::PyGeneratorExit;
use pyo3::prelude::*;
use pyo3::types::PySlice;
use rankwise_collectives::{Error, Options, ProcessGroup};

use super::arguments::{Argument, Counts, Rank, USUAL_KEY};
use super::errors::{class, exception};
use super::operations::{DROPPED, Operations};
use super::signature::{Given, Named, Surplus, bind};
use crate::exit;
use crate::group::{self, Closed, Group};
use crate::signals::{self, GroupId};
use crate::sync::lock;

/// How often the wait for the other ranks to join looks for Ctrl-C.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

/// Processes that call the same collectives in the same order, and send each other messages.
///
/// It works without PyTorch. Get one from `ProcessGroup.from_env()`, best in a `with` block. Every
/// time is in seconds, or a `timedelta`. `op` is `"sum"`, `"avg"`, `"product"`, `"min"`, `"max"`,
/// `"and"`, `"or"`, `"xor"` or a `ScaledSum`.
///
/// # Arrays
///
/// An array is anything on the CPU with the buffer protocol or DLPack, such as a NumPy array, a
/// `bytearray` or a PyTorch tensor. It counts as its elements in C order, so ranks must agree on
/// the dtype and the number of elements, but may differ in shape, strides and byte order.
///
/// - The dtypes are booleans, integers, floats and complex numbers, including `bfloat16`,
///   `float8_e4m3fn` and `float8_e5m2`. View any other dtype as `uint8`, or send an object.
/// - An array that is strided, has the other byte order or overlaps an output is copied.
/// - A read-only array, such as `bytes` or a JAX array, can only be an input.
/// - Masked arrays, Python numbers and lists are refused. `np.array(loss)` can be reduced.
///
/// Objects travel as pickles of up to 1 GiB. Unpickling runs code, so you must trust every member
/// of the job.
///
/// # Asynchronous work
///
/// Every operation except the receives of objects has a `start_` form, which returns a `Work`.
/// Leave its arrays alone until it has ended, though later collectives of the same group may take
/// them at once. Objects are pickled at the call. Waits release the GIL, so asyncio can `await
/// asyncio.to_thread(work.wait)`. Threads that need collectives at the same time should have a
/// subgroup each. Ctrl-C ends a wait and aborts the group. A forked child can't use its parent's
/// groups.
///
/// # Errors and closing
///
/// A collective takes its place in the order even if its arguments are refused. If every rank
/// refused it, the group goes on, and otherwise it fails with a mismatch. After a
/// `GroupFailedError`, the survivors can `shrink` the group. They may be one operation apart, so
/// they must then agree on their state again.
///
/// An exception that leaves a `with` block aborts the group, and the peers see its text. A dropped
/// group is closed when the next one forms. Any other is closed at exit, and the exit status is 1
/// if an operation failed unseen. A process that calls `os._exit` without closing its groups counts
/// as dead.
#[pyclass(frozen, extends = Operations, name = "ProcessGroup", module = "rankwise")]
#[derive(Debug)]
pub(crate) struct PyGroup;

type This<'a, 'py> = &'a Bound<'py, PyGroup>;

fn operations<'a>(this: This<'a, '_>) -> &'a Operations {
    this.as_super().get()
}

fn inner<'a>(this: This<'a, '_>) -> &'a Group {
    &operations(this).group
}

impl PyGroup {
    fn new(py: Python<'_>, group: Arc<Group>) -> PyResult<Py<Self>> {
        Py::new(py, PyClassInitializer::from(Operations { group }).add_subclass(Self))
    }

    /// One that somebody else closes: it is neither closed nor reported on when dropped or at exit.
    pub(crate) fn borrowed(py: Python<'_>, group: Arc<ProcessGroup>) -> PyResult<Py<Self>> {
        Self::new(py, Group::borrowed(group))
    }

    pub(crate) fn shared(this: This) -> Arc<ProcessGroup> {
        inner(this).shared().clone()
    }

    /// Makes a call of the library without the GIL.
    pub(crate) fn call<T: Send>(
        this: This,
        call: impl FnOnce(&ProcessGroup) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        operations(this).call(this.py(), call)
    }
}

fn wrap(py: Python<'_>, formed: ProcessGroup) -> PyResult<Py<PyGroup>> {
    let group = PyGroup::new(py, Group::new(GroupId::new(), formed))?;
    let is_unborrowed = |it: &mut Arc<Group>| Arc::strong_count(it.shared()) == 1;
    let dropped: Vec<_> = lock(&DROPPED).extract_if(.., is_unborrowed).collect();
    for old in dropped {
        exit::report(signals::detach(py, old.id, || old.interpret(old.close(None)))?);
    }
    Ok(group)
}

/// Joins on another thread, since nothing can interrupt a rendezvous.
pub(crate) fn join(py: Python<'_>, options: Options) -> PyResult<Result<ProcessGroup, Error>> {
    let (sender, receiver) = mpsc::channel();
    let join = move || drop(sender.send(ProcessGroup::from_env_with(options)));
    thread::Builder::new().name("rankwise-join".into()).spawn(join)?;
    py.detach(move || {
        loop {
            match receiver.recv_timeout(SIGNAL_PERIOD) {
                Ok(joined) => return Ok(joined),
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                Err(RecvTimeoutError::Disconnected) => return Ok(Err(Error::Closed)),
            }
        }
    })
}

fn close(this: This, error: Option<&str>) -> PyResult<()> {
    let (py, operations) = (this.py(), operations(this));
    let close = || operations.group.interpret(operations.group.close(error));
    let is_handler = signals::is_reentering(operations.group.id);
    match if is_handler { py.detach(close) } else { operations.detach(py, close)? } {
        Closed::Well => Ok(()),
        Closed::AfterFailure(error) | Closed::WithLoss(error) => Err(exception(py, &error)),
    }
}

#[pymethods]
impl PyGroup {
    /// Joins the job that this process was launched in. With no launcher, it is a group of one.
    ///
    /// An argument takes the place of the `RANKWISE_*` variable of its name.
    #[staticmethod]
    #[pyo3(signature = (*, timeout = None, reproducible = None, check_finite = None))]
    fn from_env(
        py: Python<'_>,
        timeout: Option<Argument<Duration>>,
        reproducible: Option<bool>,
        check_finite: Option<bool>,
    ) -> PyResult<Py<Self>> {
        let mut options = group::options().map_err(|error| exception(py, &error))?;
        options.timeout = timeout.map_or(Ok(options.timeout), |it| it.get("timeout"))?;
        options.reproducible = reproducible.unwrap_or(options.reproducible);
        options.check_finite = check_finite.unwrap_or(options.check_finite);
        wrap(py, join(py, options)?.map_err(|error| exception(py, &error))?)
    }

    /// This process's rank in the group.
    #[getter]
    fn rank(this: &Bound<'_, Self>) -> usize {
        inner(this).rank()
    }

    /// The number of ranks in the group.
    #[getter]
    fn size(this: &Bound<'_, Self>) -> usize {
        inner(this).size()
    }

    /// For each rank of this group, its rank in the whole job. Failures name those.
    #[getter]
    fn world_ranks(this: &Bound<'_, Self>) -> Vec<usize> {
        inner(this).world_ranks().to_vec()
    }

    /// The group's ranks, sorted into those that share a host.
    #[getter]
    fn hosts(this: &Bound<'_, Self>) -> Vec<Vec<usize>> {
        inner(this).hosts()
    }

    /// Whether the job's TCP connections are encrypted.
    #[getter]
    fn is_encrypted(this: &Bound<'_, Self>) -> bool {
        inner(this).is_encrypted()
    }

    /// libfabric's provider and device, if this rank uses them in place of TCP.
    #[getter]
    fn fabric(this: &Bound<'_, Self>) -> Option<String> {
        inner(this).fabric()
    }

    /// For how many seconds an operation of this group may go without progress.
    #[getter]
    fn timeout(this: &Bound<'_, Self>) -> f64 {
        inner(this).timeout().as_secs_f64()
    }

    /// Changes `timeout` on this rank, also for operations under way.
    fn set_timeout(this: &Bound<'_, Self>, timeout: Argument<Duration>) -> PyResult<()> {
        let set = inner(this).set_timeout(timeout.get("timeout")?);
        set.map_err(|error| exception(this.py(), &error))
    }

    /// Gives collectives a timeout that messages don't have, or with `None` takes it away.
    #[pyo3(signature = (timeout))]
    fn set_collective_timeout(
        this: &Bound<'_, Self>,
        timeout: Option<Argument<Duration>>,
    ) -> PyResult<()> {
        let timeout = timeout.map(|it| it.get("timeout")).transpose()?;
        inner(this).set_collective_timeout(timeout).map_err(|error| exception(this.py(), &error))
    }

    /// The slice that this rank owns of `length` elements.
    fn shard<'py>(this: &Bound<'py, Self>, length: Rank) -> PyResult<Bound<'py, PyAny>> {
        let shard = inner(this).shard(length.get("length")?);
        this.py().get_type::<PySlice>().call1((shard.start, shard.end))
    }

    /// This rank's last calls on the group, oldest first.
    fn history(this: &Bound<'_, Self>) -> Vec<String> {
        inner(this).history().iter().map(ToString::to_string).collect()
    }

    /// The error that has ended the group, if this rank knows of one.
    fn error(this: &Bound<'_, Self>) -> Option<PyErr> {
        inner(this).error().map(|error| exception(this.py(), &error))
    }

    /// Makes a group of `ranks`, in that order, and returns `None` on the ranks that are not listed.
    ///
    /// Every rank of this group calls it, with the same list.
    #[pyo3(signature = (ranks = Given(None), /, *surplus, **named))]
    #[pyo3(text_signature = "($self, ranks)")]
    fn subgroup<'py>(
        this: &Bound<'py, Self>,
        ranks: Given<'py>,
        surplus: Surplus<'_, 'py>,
        named: Option<Named<'_, 'py>>,
    ) -> PyResult<Option<Py<Self>>> {
        let (py, parent) = (this.py(), operations(this));
        bind!(parent, surplus, named; subgroup(ranks: Counts));
        let ranks = parent.admit(py, ranks.get("ranks"))?;
        parent.call(py, |group| group.subgroup(&ranks))?.map(|group| wrap(py, group)).transpose()
    }

    /// Makes one group of the ranks of each `colour`, ordered by `key` and then by their rank here.
    #[pyo3(signature = (colour = Given(None), key = Given(None), /, *surplus, **named))]
    #[pyo3(text_signature = "($self, colour, key=0)")]
    fn split<'py>(
        this: &Bound<'py, Self>,
        colour: Given<'py>,
        key: Given<'py>,
        surplus: Surplus<'_, 'py>,
        named: Option<Named<'_, 'py>>,
    ) -> PyResult<Py<Self>> {
        let (py, parent) = (this.py(), operations(this));
        bind!(parent, surplus, named; split(colour: Argument<u64>, key: Argument<i64> = USUAL_KEY));
        let wish = colour.get("colour").and_then(|colour| Ok((colour, key.get("key")?)));
        let (colour, key) = parent.admit(py, wish)?;
        wrap(py, parent.call(py, |group| group.split(colour, key))?)
    }

    /// Makes a group of `ranks`, in that order, with no part for the ranks that are not listed.
    ///
    /// The listed ranks call it with the same list and `serial`, and never again with that pair.
    #[pyo3(signature = (ranks, serial, timeout = None))]
    fn subgroup_among(
        this: &Bound<'_, Self>,
        ranks: Counts,
        serial: Argument<u64>,
        timeout: Option<Argument<Duration>>,
    ) -> PyResult<Py<Self>> {
        let (py, ranks, serial) = (this.py(), ranks.get("ranks")?, serial.get("serial")?);
        let timeout = timeout.map_or(Ok(inner(this).timeout()), |it| it.get("timeout"))?;
        wrap(py, operations(this).call(py, |group| group.subgroup_among(&ranks, serial, timeout))?)
    }

    /// Agrees with the other survivors of a failure on who is left, and makes a group of them.
    ///
    /// It waits up to `patience`, or the group's timeout, for live members that have not called it.
    #[pyo3(signature = (patience = None))]
    fn shrink(this: &Bound<'_, Self>, patience: Option<Argument<Duration>>) -> PyResult<Py<Self>> {
        let patience = patience.map_or(Ok(inner(this).timeout()), |it| it.get("patience"))?;
        let shrunk = operations(this).call(this.py(), |group| group.shrink(patience));
        // Whoever shrinks a group knows that it has ended.
        inner(this).error().iter().for_each(group::note_shown);
        wrap(this.py(), shrunk?)
    }

    /// Fails the group on every rank, which releases all that wait on it. Any thread may call it.
    fn abort(this: &Bound<'_, Self>, reason: &Bound<'_, PyAny>) {
        let (group, reason) = (inner(this), reason.to_string());
        this.py().detach(|| group.abort(&reason));
    }

    /// Leaves the group, once its collectives have ended and peers have taken what this rank sent.
    ///
    /// It raises an error of the group or of a `Work` that the program has not been given yet.
    fn close(this: &Bound<'_, Self>) -> PyResult<()> {
        close(this, exit::current_error(this.py()).as_deref())
    }

    fn __enter__<'py>(this: Bound<'py, Self>) -> Bound<'py, Self> {
        this
    }

    fn __exit__(
        this: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        raised: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let is_orderly = raised.is_none() || raised.is_instance_of::<PyGeneratorExit>();
        let Some(error) = exit::describe(raised).filter(|_| !is_orderly) else {
            return close(this, None);
        };
        // Leaving passes on the blame for another rank's fault, where aborting would take it.
        if !raised.is_instance_of::<class::GroupFailedError>() {
            let group = inner(this);
            this.py().detach(|| group.abort(&error));
        }
        // The exception under way says more than the group's error would.
        close(this, Some(&error)).or_else(|error| {
            if error.is_instance_of::<class::Error>(this.py()) { Ok(()) } else { Err(error) }
        })
    }

    fn __repr__(this: &Bound<'_, Self>) -> String {
        format!("<rankwise.ProcessGroup, rank {} of {}>", inner(this).rank(), inner(this).size())
    }
}
