//! The collectives on pickled objects: first the lengths, then the bytes.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList};
use rankwise_collectives::{Buffer, BufferMut, DType, Error, HostBuffer, ProcessGroup};

use super::arguments::Rank;
use super::collectives::Call;
use super::errors::{refusal, type_name};
use super::job::Job;

/// The longest pickle, which is also what a peer can make this rank allocate.
pub(super) const MAX_BYTES: usize = 1 << 30;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

pub(super) fn pickle(object: Object) -> PyResult<PyBackedBytes> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    // A fixed protocol, so that ranks may have different Pythons.
    let pickle = DUMPS.import(object.py(), "pickle", "dumps")?.call1((object, 5))?;
    let pickle = PyBackedBytes::from(pickle.cast_into::<PyBytes>()?);
    match pickle.len() {
        ..=MAX_BYTES => Ok(pickle),
        len => Err(refusal(format_args!(
            "the pickled object has {len} bytes, over the limit of {MAX_BYTES}; send arrays as arrays"
        ))),
    }
}

pub(super) fn unpickle(py: Python<'_>, pickle: &[u8]) -> PyResult<Py<PyAny>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(LOADS.import(py, "pickle", "loads")?.call1((PyBytes::new(py, pickle),))?.unbind())
}

/// Pickles that lie back to back.
struct Pickles {
    bytes: HostBuffer,
    counts: Vec<usize>,
}

impl Pickles {
    /// Makes room for pickles of these lengths. Peers are committed by now, so failing ends the group.
    fn with_room(group: &ProcessGroup, lengths: &[u64]) -> Result<Self, Error> {
        let counts = Vec::from_iter(lengths.iter().map(|&len| len as usize));
        let room = match counts.iter().find(|&&len| len > MAX_BYTES) {
            Some(len) => Err(format!("a pickle of {len} bytes is over the limit")),
            None => HostBuffer::zeroed(DType::U8, counts.iter().sum())
                .map_err(|error| format!("it has no memory for the objects: {error}")),
        };
        room.map(|bytes| Self { bytes, counts }).map_err(|reason| {
            group.abort(reason);
            group.error().unwrap_or(Error::Closed)
        })
    }

    fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.counts.clone().into_iter().scan(0, |end, len| {
            *end += len;
            Some(*end - len..*end)
        })
    }

    /// Fills the start with `pickles`.
    fn fill(&mut self, pickles: &[PyBackedBytes]) {
        let places = self.ranges().zip(pickles);
        self.bytes.view_mut().write(|bytes| {
            places.for_each(|(place, pickle)| bytes[place].copy_from_slice(pickle));
        });
    }

    /// A copy of `pickles`.
    fn of(group: &ProcessGroup, pickles: &[PyBackedBytes]) -> Result<Self, Error> {
        let mut joined = Self::with_room(group, &lengths(pickles))?;
        joined.fill(pickles);
        Ok(joined)
    }
}

fn lengths(pickles: &[PyBackedBytes]) -> Vec<u64> {
    pickles.iter().map(|pickle| pickle.len() as u64).collect()
}

/// What a rank gets.
enum Got {
    Nothing,
    One(HostBuffer),
    List(Pickles),
}

struct OnObjects<F> {
    name: &'static str,
    pickles: Vec<PyBackedBytes>,
    body: F,
    got: Got,
}

impl<F> Job for OnObjects<F>
where
    F: Fn(&ProcessGroup, &[PyBackedBytes]) -> Result<Got, Error> + Send + 'static,
{
    fn bytes(&self) -> usize {
        self.pickles.iter().map(|pickle| pickle.len()).sum()
    }

    fn is_compound(&self) -> bool {
        true
    }

    fn run(&mut self, group: &ProcessGroup) -> Result<(), Error> {
        self.got = group.on_behalf_of(self.name, || (self.body)(group, &self.pickles))?;
        Ok(())
    }

    fn conclude(self, py: Python<'_>, ended: PyResult<()>) -> PyResult<Py<PyAny>> {
        match ended.map(|()| self.got)? {
            Got::Nothing => Ok(py.None()),
            Got::One(pickle) => unpickle(py, pickle.view().bytes()),
            Got::List(all) => {
                let objects = all.ranges().map(|it| unpickle(py, &all.bytes.view().bytes()[it]));
                Ok(PyList::new(py, objects.collect::<PyResult<Vec<_>>>()?)?.into_any().unbind())
            }
        }
    }
}

fn job(
    name: &'static str,
    pickles: Vec<PyBackedBytes>,
    body: impl Fn(&ProcessGroup, &[PyBackedBytes]) -> Result<Got, Error> + Send + 'static,
) -> PyResult<impl Job> {
    Ok(OnObjects { name, pickles, body, got: Got::Nothing })
}

/// The length of each rank's one pickle.
fn all_lengths(group: &ProcessGroup, ours: &[PyBackedBytes]) -> Result<Vec<u64>, Error> {
    let mut all = vec![0; group.size()];
    group.all_gather(&lengths(ours), &mut all).map(|()| all)
}

impl Call {
    fn pickle_for_each_rank(&self, objects: Object) -> PyResult<Vec<PyBackedBytes>> {
        let found = match objects.len() {
            Ok(len) if len == self.size => {
                return (0..len).map(|rank| pickle(&objects.get_item(rank)?)).collect();
            }
            Ok(len) => format!("{len} of them"),
            Err(_) => type_name(objects),
        };
        let size = self.size;
        Err(refusal(format_args!(
            "objects must be a list of {size}, one for each rank, not {found}"
        )))
    }

    pub(super) fn broadcast_object(
        &mut self,
        object: Object,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let ours = (self.rank == root).then(|| pickle(object)).transpose()?;
        job("broadcast_object", Vec::from_iter(ours), move |group, ours| {
            let mut len = [lengths(ours).iter().sum()];
            group.broadcast(&mut len, root)?;
            let mut got = Pickles::with_room(group, &len)?;
            got.fill(ours);
            group.broadcast(&mut got.bytes, root).map(|()| Got::One(got.bytes))
        })
    }

    pub(super) fn all_gather_object(&mut self, object: Object) -> PyResult<impl Job + use<>> {
        job("all_gather_object", vec![pickle(object)?], |group, ours| {
            let mut got = Pickles::with_room(group, &all_lengths(group, ours)?)?;
            let Pickles { bytes, counts } = &mut got;
            bytes.view_mut().write(|all| group.all_gather_uneven(&ours[0][..], all, counts))?;
            Ok(Got::List(got))
        })
    }

    pub(super) fn gather_object(
        &mut self,
        object: Object,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        job("gather_object", vec![pickle(object)?], move |group, ours| {
            let (all, is_root) = (all_lengths(group, ours)?, group.rank() == root);
            let mut got = Pickles::with_room(group, if is_root { &all } else { &[] })?;
            let counts = Vec::from_iter(all.iter().map(|&len| len as usize));
            got.bytes
                .view_mut()
                .write(|all| group.gather_uneven(&ours[0][..], all, &counts, root))?;
            Ok(if is_root { Got::List(got) } else { Got::Nothing })
        })
    }

    pub(super) fn scatter_object(
        &mut self,
        objects: Object,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let ours = if self.rank == root { self.pickle_for_each_rank(objects)? } else { Vec::new() };
        job("scatter_object", ours, move |group, ours| {
            let mut all = lengths(ours);
            all.resize(group.size(), 0);
            group.broadcast(&mut all, root)?;
            let mut got = Pickles::with_room(group, &[all[group.rank()]])?;
            let counts = Vec::from_iter(all.iter().map(|&len| len as usize));
            group.scatter_uneven(
                &Pickles::of(group, ours)?.bytes,
                &mut got.bytes,
                &counts,
                root,
            )?;
            Ok(Got::One(got.bytes))
        })
    }

    pub(super) fn all_to_all_object(&mut self, objects: Object) -> PyResult<impl Job + use<>> {
        job("all_to_all_object", self.pickle_for_each_rank(objects)?, |group, ours| {
            let mut theirs = vec![0; group.size()];
            group.all_to_all(&lengths(ours), &mut theirs)?;
            let (sent, mut got) = (Pickles::of(group, ours)?, Pickles::with_room(group, &theirs)?);
            group.all_to_all_uneven(&sent.bytes, &mut got.bytes, &sent.counts, &got.counts)?;
            Ok(Got::List(got))
        })
    }
}
