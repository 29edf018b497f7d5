//! The collectives on pickled objects.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList};
use rankwise_collectives::{Error, ProcessGroup};

use super::arguments::Rank;
use super::collectives::Call;
use super::errors::{refusal, type_name};
use super::job::Job;

/// The longest pickle, which is also what a peer can make this rank allocate.
pub(super) const MAX_BYTES: usize = ProcessGroup::MAX_VALUE_BYTES;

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

/// What a rank gets.
enum Got {
    Nothing,
    One(Vec<u8>),
    List(Vec<Vec<u8>>),
}

struct OnObjects<F> {
    name: &'static str,
    pickles: Vec<PyBackedBytes>,
    body: F,
    got: Got,
}

impl<F> Job for OnObjects<F>
where
    F: Fn(&ProcessGroup, &[&[u8]]) -> Result<Got, Error> + Send + 'static,
{
    fn bytes(&self) -> usize {
        self.pickles.iter().map(|pickle| pickle.len()).sum()
    }

    fn is_compound(&self) -> bool {
        true
    }

    fn run(&mut self, group: &ProcessGroup) -> Result<(), Error> {
        let pickles = Vec::from_iter(self.pickles.iter().map(|pickle| &pickle[..]));
        self.got = group.on_behalf_of(self.name, || (self.body)(group, &pickles))?;
        Ok(())
    }

    fn conclude(self, py: Python<'_>, ended: PyResult<()>) -> PyResult<Py<PyAny>> {
        match ended.map(|()| self.got)? {
            Got::Nothing => Ok(py.None()),
            Got::One(pickle) => unpickle(py, &pickle),
            Got::List(all) => {
                let objects = all.iter().map(|pickle| unpickle(py, pickle));
                Ok(PyList::new(py, objects.collect::<PyResult<Vec<_>>>()?)?.into_any().unbind())
            }
        }
    }
}

fn job(
    name: &'static str,
    pickles: Vec<PyBackedBytes>,
    body: impl Fn(&ProcessGroup, &[&[u8]]) -> Result<Got, Error> + Send + 'static,
) -> PyResult<impl Job> {
    Ok(OnObjects { name, pickles, body, got: Got::Nothing })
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
            group.broadcast_bytes(ours.first().copied().unwrap_or_default(), root).map(Got::One)
        })
    }

    pub(super) fn all_gather_object(&mut self, object: Object) -> PyResult<impl Job + use<>> {
        job("all_gather_object", vec![pickle(object)?], |group, ours| {
            group.all_gather_bytes(ours[0]).map(Got::List)
        })
    }

    pub(super) fn gather_object(
        &mut self,
        object: Object,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        job("gather_object", vec![pickle(object)?], move |group, ours| {
            let all = group.gather_bytes(ours[0], root)?;
            Ok(if group.rank() == root { Got::List(all) } else { Got::Nothing })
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
            group.scatter_bytes(ours, root).map(Got::One)
        })
    }

    pub(super) fn all_to_all_object(&mut self, objects: Object) -> PyResult<impl Job + use<>> {
        job("all_to_all_object", self.pickle_for_each_rank(objects)?, |group, ours| {
            group.all_to_all_bytes(ours).map(Got::List)
        })
    }
}
