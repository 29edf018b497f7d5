//! A failure's sites and stacks, as the attributes `calls` and `stacks` of an exception.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rankwise_collectives::Failure;

#[derive(Clone, Debug, Default)]
pub(crate) struct Evidence {
    /// The fields of each `CallSite`.
    calls: Vec<(Vec<usize>, String, String, u32)>,
    stacks: BTreeMap<usize, String>,
}

impl Evidence {
    /// `renumber` gives the program's number for a world rank.
    pub(crate) fn of(failure: &Failure, renumber: impl Fn(usize) -> Option<usize>) -> Self {
        let calls = failure.calls().iter().map(|it| {
            let ranks = it.ranks.iter().copied().filter_map(&renumber).collect();
            (ranks, it.call.to_string(), it.site.file().to_owned(), it.site.line())
        });
        let stacks = failure.stacks().filter_map(|(rank, it)| Some((renumber(rank)?, it.into())));
        Self { calls: calls.collect(), stacks: stacks.collect() }
    }

    pub(crate) fn add_to(self, attributes: &Bound<'_, PyDict>) -> PyResult<()> {
        let class = attributes.py().import("rankwise._errors")?.getattr("CallSite")?;
        let calls = self.calls.into_iter().map(|fields| class.call1(fields));
        attributes.set_item("calls", calls.collect::<PyResult<Vec<_>>>()?)?;
        attributes.set_item("stacks", self.stacks)
    }
}
