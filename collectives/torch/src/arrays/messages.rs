//! Sends and receives, of arrays and of objects.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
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
use crate::sync::lock;
use crate::unseen::{Entry, Tracked};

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

/// The memory of an array or a pickle, with what keeps it alive while the library has it.
struct Owned<T> {
    memory: RawBuffer,
    _owner: T,
}

type OwnedArray = Owned<Arc<HeldArray>>;

impl<T> Buffer for Owned<T> {
    type Element = Dynamic;

    fn view(&self) -> View<'_> {
        self.memory.view()
    }
}

impl BufferMut for OwnedArray {
    fn view_mut(&mut self) -> ViewMut<'_> {
        self.memory.view_mut()
    }
}

impl Owned<PyBackedBytes> {
    fn of_object(object: Object) -> PyResult<Self> {
        let pickle = pickle(object)?;
        // SAFETY: the bytes neither move nor change while their owner lives, and are only read.
        let memory = unsafe { RawBuffer::new(pickle.as_ptr().cast_mut(), pickle.len(), PICKLE) };
        Ok(Self { memory, _owner: pickle })
    }
}

struct HeldArray {
    /// Used only once the operation has ended.
    array: Mutex<Array>,
    holds: Py<Holds>,
}

impl HeldArray {
    fn new(py: Python<'_>, mut array: Array, holds: Holds) -> PyResult<(Arc<Self>, OwnedArray)> {
        // SAFETY: the buffer keeps the array alive, and nothing uses it until the operation has ended.
        let memory = unsafe { array.alias() };
        let held = Arc::new(Self { array: Mutex::new(array), holds: Py::new(py, holds)? });
        Ok((held.clone(), Owned { memory, _owner: held }))
    }
}

/// A send or a receive that has been started.
struct Message<T: Send + 'static, B: Send + 'static> {
    work: Work<T, B>,
    /// What has come, which for a send is nothing.
    received: fn(&Work<T, B>) -> Option<library::Received>,
    held: Option<Arc<HeldArray>>,
    entry: Entry,
}

impl<T: Send + 'static, B: Send + 'static> Message<T, B> {
    /// Moves a message that has come from the array's copy into the array, unless that is done.
    fn deliver(&self) -> Option<library::Received> {
        let (received, held) = (self.received)(&self.work).zip(self.held.as_ref())?;
        lock(&held.array).copy_out(received.len);
        Some(received)
    }
}

/// The message must reach the array also if nobody waits for it.
impl<T: Send + 'static, B: Send + 'static> Wake for Message<T, B> {
    fn wake(self: Arc<Self>) {
        self.deliver();
    }
}

impl<T: Send + 'static, B: Send + 'static> Tracked for Message<T, B> {
    fn account(&self) {
        // What closing has cut short, `close` itself reports.
        let error = self.entry.is_open().then(|| self.work.error()).flatten();
        error.iter().filter(|it| !matches!(it, Error::Closed)).for_each(|it| self.entry.keep(it));
    }
}

impl<T: Send + 'static, B: Send + 'static> Drop for Message<T, B> {
    fn drop(&mut self) {
        self.account();
    }
}

/// The program's handle of a message.
struct Handle<T: Send + 'static, B: Send + 'static>(Arc<Message<T, B>>);

impl<T: Send + 'static, B: Send + 'static> Handle<T, B> {
    fn new(
        group: &Operations,
        work: Work<T, B>,
        received: fn(&Work<T, B>) -> Option<library::Received>,
        held: Option<Arc<HeldArray>>,
    ) -> Self {
        let entry = Entry::new(&group.group.unseen);
        let message = Arc::new(Message { work, received, held, entry });
        message.entry.track(Arc::<Message<T, B>>::downgrade(&message));
        Self(message)
    }

    /// Keeps the message until it has ended, and delivers it then.
    fn follow(&self) {
        self.0.work.wake_when_completed(&Waker::from(self.0.clone()));
    }
}

impl<T: Send + 'static, B: Send + 'static> Started for Handle<T, B> {
    fn is_completed(&self) -> bool {
        let is_completed = self.0.work.is_completed();
        is_completed.then(|| self.0.deliver());
        is_completed
    }

    fn wait(&self, limit: Option<Duration>) -> bool {
        self.0.work.wait_completed(limit) && self.is_completed()
    }

    fn conclude(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let Message { work, held, entry, .. } = &*self.0;
        let received = self.0.deliver().map(Received::new);
        entry.dismiss();
        held.iter().for_each(|held| Holds::release(held.holds.bind(py)));
        work.error().map_or_else(|| received.into_py_any(py), |error| Err(exception(py, &error)))
    }
}

impl<T: Send + 'static, B: Send + 'static> Drop for Handle<T, B> {
    fn drop(&mut self) {
        if self.0.entry.is_open() {
            self.follow();
        }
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
        let (held, buffer) = HeldArray::new(py, array, holds)?;
        let work = group.detach(py, || group.group.start_send(buffer, to, tag))?;
        Ok(PyWork::new(this, Handle::new(group, work, |_| None, Some(held))))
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
        let (held, buffer) = HeldArray::new(py, array, holds)?;
        let receiving = group.detach(py, || {
            let work = match source {
                Some(source) => group.group.start_recv(buffer, source, tag),
                None => group.group.start_recv_any(buffer, tag),
            };
            let receiving = Handle::new(group, work, Work::received, Some(held));
            if is_staged {
                receiving.follow();
            }
            receiving
        })?;
        Ok(PyWork::new(this, receiving))
    }

    pub(super) fn send_pickle(&self, object: Object, to: Rank, tag: Tag) -> PyResult<()> {
        let (to, tag, buffer) = (to.get("to")?, tag.get("tag")?, Owned::of_object(object)?);
        self.call(object.py(), |group| group.send(&buffer, to, tag))
    }

    pub(super) fn start_sending_pickle(
        this: &Bound<'_, Self>,
        object: Object,
        to: Rank,
        tag: Tag,
    ) -> PyResult<PyWork> {
        let (to, tag, buffer) = (to.get("to")?, tag.get("tag")?, Owned::of_object(object)?);
        let group = this.get();
        let work = group.detach(this.py(), || group.group.start_send(buffer, to, tag))?;
        Ok(PyWork::new(this, Handle::new(group, work, |_| None, None)))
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
