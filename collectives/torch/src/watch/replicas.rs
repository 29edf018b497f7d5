//! The watch `drift` for one list of parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use rankwise_collectives::ProcessGroup;
use rankwise_devices::{Device, DeviceId};
use rankwise_watch::{Replica, Watch};

use super::elements::Elements;
use super::errors::exception;
use crate::arrays::{PyGroup, refusal};
use crate::sync::lock;

/// A name, a key, a set, a tensor, and the GPU that this is on.
type Described = (String, String, Option<String>, Elements, Option<u32>);

#[pyclass(module = "rankwise._native", frozen)]
#[derive(Debug)]
pub(super) struct Replicas {
    inner: Mutex<rankwise_watch::Replicas>,
    group: Mutex<Weak<ProcessGroup>>,
}

#[pymethods]
impl Replicas {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let watch = Watch::from_env().map_err(|error| exception(py, &error))?;
        Ok(Self { inner: Mutex::new(watch.replicas()), group: Mutex::default() })
    }

    /// Begins anew after so many `steps`, if the group is another or the ranks are `out_of_step`.
    fn follow(&self, group: &Bound<'_, PyGroup>, steps: u64, out_of_step: bool) {
        let (group, mut last) = (PyGroup::shared(group), lock(&self.group));
        if out_of_step || last.as_ptr() != Arc::as_ptr(&group) {
            *last = Arc::downgrade(&group);
            lock(&self.inner).restart(&group, steps);
        }
    }

    fn is_due(&self, py: Python<'_>, step: u64) -> bool {
        py.detach(|| lock(&self.inner).is_due(step))
    }

    fn compare(
        &self,
        py: Python<'_>,
        step: u64,
        tensors: Vec<Described>,
        site: (String, u32),
    ) -> PyResult<()> {
        let open = |gpu| Device::open(DeviceId::Cuda(gpu)).map(|device| (gpu, device));
        let gpus = BTreeSet::from_iter(tensors.iter().filter_map(|it| it.4)).into_iter().map(open);
        let gpus = gpus.collect::<Result<BTreeMap<_, _>, _>>().map_err(refusal)?;
        let replicas = tensors.iter().map(|(name, key, set, elements, gpu)| {
            let tensor = elements.tensor_on(gpu.map(|it| gpus[&it].stream()))?;
            let mut replica = Replica::new(name, tensor);
            (replica.set, replica.site) = (set.as_deref(), (&*site.0, site.1));
            replica.key = key;
            Ok(replica)
        });
        let replicas = replicas.collect::<PyResult<Vec<_>>>()?;
        let compared = py.detach(|| lock(&self.inner).compare(step, &replicas));
        compared.map_err(|error| exception(py, &error))
    }
}
