//! A step, which the ranks of a host divide among them.
//!
//! They have one state in common, and reach each other's weights. So between two barriers each takes
//! its share of the elements, as if all parameters lay end to end, and needs nothing of the others.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use rankwise_collectives::{Error, ProcessGroup, shard};

use super::cores::{self, BLOCK};
use super::parameter::{Description, Parameter};
use crate::arrays::PyGroup;

const NONE: u64 = u64::MAX;

/// The blocks that begin in a rank's shard, each with its parameter's number.
fn blocks(parameters: &[Parameter], rank: usize, size: usize) -> Vec<(usize, Range<usize>)> {
    let ours = shard(parameters.iter().map(Parameter::len).sum(), rank, size);
    let (mut blocks, mut before) = (Vec::new(), 0);
    for (number, len) in parameters.iter().map(Parameter::len).enumerate() {
        let [first, end] = [ours.start, ours.end].map(|it| it.saturating_sub(before).min(len));
        let starts = (first.next_multiple_of(BLOCK)..end).step_by(BLOCK);
        blocks.extend(starts.map(|start| (number, start..len.min(start + BLOCK))));
        before += len;
    }
    blocks
}

/// Returns a parameter whose weights were not the same on all ranks, and a rank that differed.
fn update(parameters: &[Parameter], rank: usize, size: usize, threads: usize) -> Option<[u64; 2]> {
    let (blocks, odd) = (blocks(parameters, rank, size), OnceLock::new());
    let bytes = blocks.iter().map(|(_, range)| range.len() * size_of::<f32>()).sum();
    cores::share(blocks.len(), bytes, threads, |block| {
        let (number, range) = blocks[block].clone();
        // SAFETY: each block goes to one thread of one rank.
        if let Some(replica) = unsafe { parameters[number].update(range) } {
            odd.get_or_init(|| {
                [number, replica + usize::from(replica >= rank)].map(|it| it as u64)
            });
        }
    });
    odd.into_inner()
}

#[pyclass(frozen, module = "rankwise._native")]
#[derive(Debug)]
pub(super) struct Updater {
    /// Nothing on a rank that updates all weights itself.
    host: Option<Py<PyGroup>>,
    is_unfinished: AtomicBool,
}

#[pymethods]
impl Updater {
    #[new]
    fn new(host: Option<Py<PyGroup>>) -> Self {
        Self { host, is_unfinished: false.into() }
    }

    /// Whether a step is under way or has failed, so that only some elements are new.
    #[getter]
    fn is_unfinished(&self) -> bool {
        self.is_unfinished.load(Ordering::Relaxed)
    }

    /// Returns a parameter whose weights were not the same on all ranks, and two that differed.
    fn step(
        &self,
        py: Python<'_>,
        parameters: Vec<Description>,
        threads: usize,
    ) -> PyResult<Option<[u64; 3]>> {
        let parameters =
            parameters.into_iter().map(Parameter::new).collect::<PyResult<Vec<_>>>()?;
        let Some(host) = &self.host else {
            py.detach(|| update(&parameters, 0, 1, threads));
            return Ok(None);
        };
        let together = |host: &ProcessGroup| -> Result<_, Error> {
            self.is_unfinished.store(true, Ordering::Relaxed);
            host.barrier()?;
            let odd = update(&parameters, host.rank(), host.size(), threads).unwrap_or([NONE; 2]);
            let mut all = vec![0; 2 * host.size()];
            host.all_gather(&odd[..], &mut all)?;
            self.is_unfinished.store(false, Ordering::Relaxed);
            let found = (0..).zip(all.as_chunks().0).find(|&(_, it)| *it != [NONE; 2]);
            Ok(found.map(|(owner, &[number, other])| [number, other.min(owner), other.max(owner)]))
        };
        PyGroup::call(host.bind(py), |host| host.on_behalf_of("optimizer_step", || together(host)))
    }
}
