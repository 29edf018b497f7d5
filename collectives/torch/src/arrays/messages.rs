//! Sends and receives, of arrays and of objects.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rankwise_collectives::{
    self as library, Buffer, BufferMut, DType, Dynamic, Error, HostBuffer, ProcessGroup, RawBuffer,
    View, ViewMut, Work,
};

use super::arguments::{Rank, Tag};
use super::errors::exception;
use super::memory::{Access, Array, Holds};
use super::objects::{MAX_BYTES, pickle, unpickle};
use super::operations::Operations;
use super::work::{PyWork, Started};
use crate::lock;

/// Not `U8`, so that a message of plain bytes is never taken for a pickle.
const PICKLE: DType = DType::I8;
/// A longer pickle takes a second receive, once the first has told its length.
const FIRST_GUESS: usize = 4096;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// What a receive got: `len` elements from rank `source`.
#[pyclass(frozen, get_all, module = "rankwise")]
#[derive(Debug)]
pub(super) struct Received {
    source: usize,
    len: usize,
}

#[pymethods]
impl Received {
    fn __repr__(&self) -> String {
        format!("Received(source={}, len={})", self.source, self.len)
    }
}

impl Received {
    fn new(received: library::Received) -> Self {
        Self { source: received.source, len: received.len }
    }
}

/// An array or a pickle, which stays alive for as long as the library has this.
struct Loan<T> {
    memory: RawBuffer,
    _owner: T,
}

type ArrayLoan = Loan<Arc<Lent>>;

impl<T> Buffer for Loan<T> {
    type Element = Dynamic;

    fn view(&self) -> View<'_> {
        self.memory.view()
    }
}

impl BufferMut for ArrayLoan {
    fn view_mut(&mut self) -> ViewMut<'_> {
        self.memory.view_mut()
    }
}

impl Loan<PyBackedBytes> {
    fn of_object(object: Object) -> PyResult<Self> {
        let pickle = pickle(object)?;
        // SAFETY: the bytes neither move nor change while their owner lives, and are only read.
        let memory = unsafe { RawBuffer::new(pickle.as_ptr().cast_mut(), pickle.len(), PICKLE) };
        Ok(Self { memory, _owner: pickle })
    }
}

struct Lent {
    /// Used only once the operation has ended.
    array: Mutex<Array>,
    holds: Py<Holds>,
}

impl Lent {
    fn loan(py: Python<'_>, mut array: Array, holds: Holds) -> PyResult<(Arc<Self>, ArrayLoan)> {
        // SAFETY: the loan keeps the array alive, and nothing uses it until the operation has ended.
        let memory = unsafe { array.alias() };
        let lent = Arc::new(Self { array: Mutex::new(array), holds: Py::new(py, holds)? });
        Ok((lent.clone(), Loan { memory, _owner: lent }))
    }
}

struct Sending<T> {
    work: Work<Loan<T>>,
    lent: Option<Arc<Lent>>,
}

impl<T: Send + 'static> Started for Sending<T> {
    fn is_completed(&self) -> bool {
        self.work.is_completed()
    }

    fn wait(&self, limit: Option<Duration>) -> bool {
        self.work.wait_completed(limit)
    }

    fn conclude(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.lent.iter().for_each(|lent| Holds::release(lent.holds.bind(py)));
        self.work.error().map_or(Ok(py.None()), |error| Err(exception(py, &error)))
    }

    fn abandon(&self, group: &Operations) {
        group.group.note_lost_work();
    }
}

struct Receiving {
    work: Work<(ArrayLoan, library::Received), ArrayLoan>,
    lent: Arc<Lent>,
}

impl Receiving {
    /// Moves a message that has come from the array's copy into the array, unless that is done.
    fn deliver(&self) -> Option<library::Received> {
        self.work.received().inspect(|received| lock(&self.lent.array).copy_out(received.len))
    }
}

/// The message must reach the array also if nobody waits for it.
impl Wake for Receiving {
    fn wake(self: Arc<Self>) {
        self.deliver();
    }
}

impl Started for Arc<Receiving> {
    fn is_completed(&self) -> bool {
        let is_completed = self.work.is_completed();
        is_completed.then(|| self.deliver());
        is_completed
    }

    fn wait(&self, limit: Option<Duration>) -> bool {
        self.work.wait_completed(limit) && self.is_completed()
    }

    fn conclude(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let received = self.deliver();
        Holds::release(self.lent.holds.bind(py));
        match received {
            Some(received) => Ok(Py::new(py, Received::new(received))?.into_any()),
            None => Err(exception(py, &self.work.error().unwrap_or(Error::Closed))),
        }
    }

    fn abandon(&self, group: &Operations) {
        group.group.note_lost_work();
    }
}

#[inline]
fn receive(
    group: &ProcessGroup,
    data: &mut impl BufferMut,
    source: Option<usize>,
    tag: u64,
) -> Result<library::Received, Error> {
    match source {
        Some(source) => group.recv(data, source, tag),
        None => group.recv_any(data, tag),
    }
}

/// The source, or `None` for any, and the tag.
#[inline]
fn address(source: Option<Rank>, tag: Tag) -> PyResult<(Option<usize>, u64)> {
    Ok((source.map(|source| source.get("source")).transpose()?, tag.get("tag")?))
}

impl Operations {
    pub(super) fn send_array(&self, data: Object, to: Rank, tag: Tag) -> PyResult<()> {
        let (to, tag, mut holds) = (to.get("to")?, tag.get("tag")?, Holds::default());
        let mut array = holds.take(data, "the data", Access::Read)?;
        self.call(data.py(), |group| {
            array.copy_in();
            group.send(&array, to, tag)
        })
    }

    pub(super) fn start_sending_array(
        this: &Bound<'_, Self>,
        data: Object,
        to: Rank,
        tag: Tag,
    ) -> PyResult<PyWork> {
        let (py, group) = (this.py(), this.get());
        let (to, tag, mut holds) = (to.get("to")?, tag.get("tag")?, Holds::default());
        let mut array = holds.take(data, "the data", Access::Read)?;
        if array.is_staged() {
            py.detach(|| array.copy_in());
        }
        let (lent, loan) = Lent::loan(py, array, holds)?;
        let work = group.detach(py, || group.group.start_send(loan, to, tag))?;
        Ok(PyWork::new(this, Sending { work, lent: Some(lent) }))
    }

    pub(super) fn receive_array(
        &self,
        data: Object,
        source: Option<Rank>,
        tag: Tag,
    ) -> PyResult<Received> {
        let ((source, tag), mut holds) = (address(source, tag)?, Holds::default());
        let mut array = holds.take(data, "the data", Access::Write)?;
        self.call(data.py(), |group| {
            let received = receive(group, &mut array, source, tag)?;
            array.copy_out(received.len);
            Ok(Received::new(received))
        })
    }

    pub(super) fn start_receiving_array(
        this: &Bound<'_, Self>,
        data: Object,
        source: Option<Rank>,
        tag: Tag,
    ) -> PyResult<PyWork> {
        let (py, group) = (this.py(), this.get());
        let ((source, tag), mut holds) = (address(source, tag)?, Holds::default());
        let array = holds.take(data, "the data", Access::Write)?;
        let is_staged = array.is_staged();
        let (lent, loan) = Lent::loan(py, array, holds)?;
        let receiving = group.detach(py, || {
            let work = match source {
                Some(source) => group.group.start_recv(loan, source, tag),
                None => group.group.start_recv_any(loan, tag),
            };
            let receiving = Arc::new(Receiving { work, lent });
            if is_staged {
                receiving.work.wake_when_completed(&Waker::from(receiving.clone()));
            }
            receiving
        })?;
        Ok(PyWork::new(this, receiving))
    }

    pub(super) fn send_pickle(&self, object: Object, to: Rank, tag: Tag) -> PyResult<()> {
        let (to, tag, loan) = (to.get("to")?, tag.get("tag")?, Loan::of_object(object)?);
        self.call(object.py(), |group| group.send(&loan, to, tag))
    }

    pub(super) fn start_sending_pickle(
        this: &Bound<'_, Self>,
        object: Object,
        to: Rank,
        tag: Tag,
    ) -> PyResult<PyWork> {
        let (to, tag, loan) = (to.get("to")?, tag.get("tag")?, Loan::of_object(object)?);
        let group = this.get();
        let work = group.detach(this.py(), || group.group.start_send(loan, to, tag))?;
        Ok(PyWork::new(this, Sending { work, lent: None }))
    }

    /// Returns the object, and the rank that sent it.
    pub(super) fn receive_pickle(
        &self,
        py: Python<'_>,
        source: Option<Rank>,
        tag: Tag,
    ) -> PyResult<(Py<PyAny>, usize)> {
        let (source, tag) = address(source, tag)?;
        let mut room = FIRST_GUESS;
        // The room only grows, and another thread may take the message that it was made for.
        loop {
            let buffer = HostBuffer::zeroed(PICKLE, room);
            let mut buffer = buffer.map_err(|error| PyMemoryError::new_err(error.to_string()))?;
            match self.detach(py, || receive(&self.group, &mut buffer, source, tag))? {
                Ok(got) => {
                    return Ok((unpickle(py, &buffer.view().bytes()[..got.len])?, got.source));
                }
                Err(Error::Unfit { message: (PICKLE, len @ ..=MAX_BYTES), .. }) => room = len,
                Err(error) => return Err(exception(py, &error)),
            }
        }
    }
}
