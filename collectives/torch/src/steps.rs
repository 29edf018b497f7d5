//! Counts a script's steps, over which a slow rank is judged.

use std::collections::HashSet;
use std::sync::Mutex;

use pyo3::prelude::*;

use crate::group;
use crate::sync::lock;

/// A program that makes a new optimiser for each step never repeats one.
const MAX_OPTIMIZERS: usize = 1 << 14;

/// The optimisers that have moved in the present step.
static MOVED: Mutex<Option<HashSet<usize>>> = Mutex::new(None);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(note_optimizer_step, module)?)
}

/// A step may have several optimisers, so the next begins only when one of them comes again.
#[pyfunction]
fn note_optimizer_step(optimizer: usize) {
    let mut moved = lock(&MOVED);
    let moved = moved.get_or_insert_default();
    if moved.is_empty() || moved.contains(&optimizer) || moved.len() == MAX_OPTIMIZERS {
        moved.clear();
        let mut jobs = HashSet::new();
        let open = group::all_open();
        let firsts = open.iter().filter(|it| jobs.insert(it.brake().job().to_owned()));
        firsts.for_each(|it| it.count_step());
    }
    moved.insert(optimizer);
}
