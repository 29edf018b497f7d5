//! `rankwise-elastic` for `python/rankwise/_elastic`, which passes tensors by their addresses.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::exceptions::{PyOSError, PySystemExit};
use pyo3::prelude::*;
use rankwise_collectives::{Buffer, Compression, DType, RawBuffer};
use rankwise_elastic::{Batch, Config, Elastic, Error, Gradient, State, StateError};

use crate::arrays::{Argument, Op, PyGroup, class, exception, join, refusal};
use crate::group;
use crate::signals::{self, GroupId};
use crate::sync::lock;

/// What a shell reports for a process that SIGTERM has ended.
const TERMINATED: i32 = 128 + libc::SIGTERM;

pyo3::import_exception!(rankwise._errors, OutsideError);
pyo3::import_exception!(rankwise._errors, RootLostError);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Rank>()?;
    module.add_class::<Upcoming>()
}

fn dtype(name: &str) -> PyResult<DType> {
    name.parse().map_err(|_| refusal(format_args!("rankwise has no dtype {name}")))
}

/// A contiguous CPU tensor, which its caller keeps and leaves alone during the call.
#[derive(FromPyObject)]
struct Span(usize, usize, String);

impl Span {
    fn buffer(&self) -> PyResult<RawBuffer> {
        let Self(address, len, name) = self;
        // SAFETY: only this package makes spans, and it keeps to the above.
        Ok(unsafe {
            RawBuffer::new(std::ptr::with_exposed_provenance_mut(*address), *len, dtype(name)?)
        })
    }
}

/// An object with `save() -> (spans, their owner)` and `load(address, length)`. Its attribute
/// `weights` has the other methods, which give spans likewise, and take one.
#[derive(Debug)]
struct PyState(Py<PyAny>);

impl PyState {
    fn read<T, const N: usize>(
        &self,
        method: &str,
        values: &mut Vec<T>,
        from_bytes: impl Fn([u8; N]) -> T,
    ) -> Result<(), StateError> {
        Python::attach(|py| {
            let (spans, _owner): (Vec<Span>, Py<PyAny>) =
                self.0.getattr(py, "weights")?.call_method0(py, method)?.extract(py)?;
            for span in spans {
                let buffer = span.buffer()?;
                values.extend(buffer.view().bytes().as_chunks().0.iter().map(|it| from_bytes(*it)));
            }
            Ok(())
        })
    }

    fn write<T>(&self, method: &str, values: &[T], dtype: &str) -> Result<(), StateError> {
        let span = (values.as_ptr().expose_provenance(), values.len(), dtype);
        let call =
            |py: Python<'_>| self.0.getattr(py, "weights")?.call_method1(py, method, (span,));
        Ok(Python::attach(|py| call(py).map(drop))?)
    }
}

impl State for PyState {
    fn save(&mut self, bytes: &mut Vec<u8>) -> Result<(), StateError> {
        Python::attach(|py| {
            let (spans, _owner): (Vec<Span>, Py<PyAny>) =
                self.0.call_method0(py, "save")?.extract(py)?;
            let buffers = spans.iter().map(Span::buffer).collect::<PyResult<Vec<_>>>()?;
            // With room for what the job appends, so that nothing is copied twice.
            bytes.try_reserve_exact(
                buffers.iter().map(|it| it.view().bytes().len()).sum::<usize>() + 64,
            )?;
            ask_for_huge_pages(bytes);
            buffers.iter().for_each(|it| bytes.extend_from_slice(it.view().bytes()));
            Ok(())
        })
    }

    fn load(&mut self, bytes: &[u8]) -> Result<(), StateError> {
        let span = (bytes.as_ptr().expose_provenance(), bytes.len());
        Ok(Python::attach(|py| self.0.call_method1(py, "load", span).map(drop))?)
    }

    fn weights(&mut self, weights: &mut Vec<f32>) -> Result<(), StateError> {
        self.read("weights", weights, f32::from_ne_bytes)
    }

    fn set_weights(&mut self, weights: &[f32]) -> Result<(), StateError> {
        self.write("set_weights", weights, "float32")
    }

    fn statistics(&mut self, statistics: &mut Vec<f64>) -> Result<(), StateError> {
        self.read("statistics", statistics, f64::from_ne_bytes)
    }

    fn set_statistics(&mut self, statistics: &[f64]) -> Result<(), StateError> {
        self.write("set_statistics", statistics, "float64")
    }
}

/// The job stands still while it saves, and with small pages most of that time is page faults.
fn ask_for_huge_pages(bytes: &mut Vec<u8>) {
    // Such a vector has a mapping of its own. If the advice split that, growing would copy it.
    if bytes.capacity() >= 64 << 20 {
        // SAFETY: the pages that the vector lies in are mapped, and the advice changes no contents.
        unsafe {
            let before = bytes.as_ptr().addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let start = bytes.as_mut_ptr().wrapping_sub(before);
            libc::madvise(start.cast(), before + bytes.capacity(), libc::MADV_HUGEPAGE);
        }
    }
}

fn raise(py: Python<'_>, error: Error) -> PyErr {
    match error {
        Error::Finished => PySystemExit::new_err(0),
        Error::Left(_) => {
            crate::exit::say(error);
            PySystemExit::new_err(TERMINATED)
        }
        Error::Group(error) => exception(py, &error),
        Error::State(error) => {
            error.downcast().map_or_else(|other| class::Error::new_err(other.to_string()), |it| *it)
        }
        Error::Outside => OutsideError::new_err(error.to_string()),
        Error::RootLost(_) => RootLostError::new_err(error.to_string()),
        Error::Usage(_) | Error::Mismatch { .. } => refusal(error),
        Error::Checkpoint { .. } => PyOSError::new_err(error.to_string()),
        _ => class::Error::new_err(error.to_string()),
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    samples: Argument<usize>,
    batch_size: Argument<usize>,
    micro_batch_size: Option<Argument<usize>>,
    seed: Argument<u64>,
    shuffle: bool,
    drop_last: bool,
    checkpoints: Option<PathBuf>,
    checkpoint_interval: Option<Argument<Duration>>,
    timeout: Option<Argument<Duration>>,
    compress: Option<Argument<Compression>>,
    local_steps: Option<Argument<u64>>,
    merge_after: Option<Argument<u64>>,
    outer_lr: Option<f32>,
    outer_momentum: Option<f32>,
}

impl Settings {
    fn config(self, py: Python<'_>) -> PyResult<Config> {
        let config =
            Config::new(self.samples.get("len(dataset)")?, self.batch_size.get("batch_size")?);
        let mut config = config.map_err(|error| raise(py, error))?;
        config.micro_batch_size =
            self.micro_batch_size.map(|it| it.get("micro_batch_size")).transpose()?;
        (config.seed, config.shuffle, config.drop_last) =
            (self.seed.get("seed")?, self.shuffle, self.drop_last);
        config.checkpoints = self.checkpoints;
        config.checkpoint_interval =
            self.checkpoint_interval.map(|it| it.get("checkpoint_interval")).transpose()?;
        config.compress = self.compress.map(|it| it.get("compress")).transpose()?;
        config.local_steps = self.local_steps.map(|it| it.get("local_steps")).transpose()?;
        config.merge_after = self.merge_after.map(|it| it.get("merge_after")).transpose()?;
        if config.local_steps.is_none() && self.outer_lr.or(self.outer_momentum).is_some() {
            return Err(refusal("outer_lr and outer_momentum need local_steps"));
        }
        config.outer_lr = self.outer_lr.unwrap_or(config.outer_lr);
        config.outer_momentum = self.outer_momentum.unwrap_or(config.outer_momentum);
        config.options = group::options().map_err(|error| exception(py, &error))?;
        config.options.standing_receives = true;
        if let Some(timeout) = self.timeout {
            config.options.timeout = timeout.get("timeout")?;
        }
        Ok(config)
    }
}

/// One rank of an elastic job.
#[pyclass(frozen, name = "ElasticRank", module = "rankwise._native")]
#[derive(Debug)]
struct Rank {
    id: GroupId,
    job: Mutex<Option<(Elastic, PyState)>>,
}

impl Rank {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Elastic, &mut PyState) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let called = signals::detach(py, self.id, || {
            let in_use =
                |_| Error::Usage("the job is in another call, perhaps on another thread".into());
            let mut held = self.job.try_lock().map_err(in_use)?;
            let (job, state) =
                held.as_mut().ok_or(Error::Usage("this rank has left the job".into()))?;
            call(job, state)
        });
        called?.map_err(|error| raise(py, error))
    }
}

#[pymethods]
impl Rank {
    /// `gradients` are each one's dtype, length, and whether it is rare.
    #[new]
    fn new(
        py: Python<'_>,
        settings: Settings,
        gradients: Vec<(String, usize, bool)>,
        state: Py<PyAny>,
        group: Option<Bound<'_, PyGroup>>,
    ) -> PyResult<Self> {
        let keeps_timeout = settings.timeout.is_none();
        let (mut config, mut state, id) = (settings.config(py)?, PyState(state), GroupId::new());
        let gradients = gradients.iter().map(|(name, len, is_rare)| {
            let gradient = Gradient::new(dtype(name)?, *len);
            Ok(if *is_rare { gradient.rare() } else { gradient })
        });
        let gradients = gradients.collect::<PyResult<Vec<_>>>()?;
        let mut group = group.as_ref().map(PyGroup::shared);
        if let Some(group) = &group {
            let timeout = if keeps_timeout { group.timeout() } else { config.options.timeout };
            config.options = group.options().clone();
            config.options.timeout = timeout;
        } else if config.join.is_empty() {
            let formed = join(py, config.options.clone())?;
            group = Some(Arc::new(formed.map_err(|error| exception(py, &error))?));
        }
        let job = signals::detach(py, id, || match group {
            Some(group) => Elastic::start_in(group, config, &gradients, &mut state),
            None => Elastic::start(config, &gradients, &mut state),
        });
        Ok(Self { id, job: Mutex::new(Some((job?.map_err(|error| raise(py, error))?, state))) })
    }

    /// The step, the epoch, the seed, the rank, the size, and a number that stands for the group.
    fn standing(&self, py: Python<'_>) -> PyResult<(u64, u64, u64, usize, usize, usize)> {
        self.call(py, |job, _| {
            let group = job.group().map_or(0, |group| Arc::as_ptr(group).addr());
            Ok((job.step(), job.epoch(), job.seed(), job.rank(), job.size(), group))
        })
    }

    fn group(&self, py: Python<'_>) -> PyResult<Option<Py<PyGroup>>> {
        let group = self.call(py, |job, _| Ok(job.group().cloned()))?;
        group.map(|group| PyGroup::borrowed(py, group)).transpose()
    }

    fn address(&self, py: Python<'_>) -> PyResult<String> {
        self.call(py, |job, _| Ok(job.address().to_string()))
    }

    fn next_batch(&self, py: Python<'_>) -> PyResult<Option<(u64, Vec<usize>)>> {
        Ok(self.call(py, |job, state| job.next_batch(state))?.map(pair))
    }

    fn upcoming(&self, py: Python<'_>) -> PyResult<Upcoming> {
        self.call(py, |job, _| Ok(Upcoming(Mutex::new(Box::new(job.upcoming())))))
    }

    fn add(&self, py: Python<'_>, gradient: usize, mean: Span) -> PyResult<()> {
        let mean = mean.buffer()?;
        self.call(py, |job, _| job.add(gradient, &mean))
    }

    /// Those of the first `count` gradients that some rank has added to.
    fn used(&self, py: Python<'_>, count: usize) -> PyResult<Vec<usize>> {
        self.call(py, |job, _| Ok((0..count).filter(|&it| job.has_mean(it)).collect()))
    }

    fn mean(&self, py: Python<'_>, gradient: usize, output: Span) -> PyResult<()> {
        let mut output = output.buffer()?;
        self.call(py, |job, _| job.mean(gradient, &mut output))
    }

    fn all_reduce(&self, py: Python<'_>, data: Span, op: Op) -> PyResult<()> {
        let (mut data, op) = (data.buffer()?, op.get("op")?);
        self.call(py, |job, _| job.all_reduce(&mut data, op))
    }

    fn broadcast(&self, py: Python<'_>, data: Span, root: Argument<usize>) -> PyResult<()> {
        let (mut data, root) = (data.buffer()?, root.get("root")?);
        self.call(py, |job, _| job.broadcast(&mut data, root))
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |job, _| job.barrier())
    }

    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |job, _| {
            job.leave();
            Ok(())
        })
    }

    fn finish(&self, py: Python<'_>, saves: bool) -> PyResult<()> {
        self.call(py, |job, state| if saves { job.finish(state) } else { job.finish_unsaved() })
    }

    /// Leaves at once, unless another thread is in a call.
    fn abandon(&self, py: Python<'_>) {
        py.detach(|| drop(self.job.try_lock().map(|mut held| held.take())));
    }
}

fn pair(batch: Batch) -> (u64, Vec<usize>) {
    (batch.seed, batch.indices)
}

/// The batches that a rank expects.
#[pyclass(frozen, module = "rankwise._native")]
struct Upcoming(Mutex<Box<dyn Iterator<Item = Batch> + Send>>);

#[pymethods]
impl Upcoming {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self) -> Option<(u64, Vec<usize>)> {
        lock(&self.0).next().map(pair)
    }
}
