//! From a function and its input shapes to a list of steps over planned memory.
//!
//! | Pass | Gives |
//! |---|---|
//! | `split` | Once for an elastic job: a function's halves before and after its all-reduces |
//! | `shard` | Once for a graph: the all-reduces that run as one with their updates |
//! | `order` | The function's nodes, in an order that doesn't depend on shapes |
//! | `lower` | *Items*: operations with one result each, on known layouts |
//! | `simplify` | Fewer items: equal ones merged, dead ones dropped |
//! | `fuse` | *Units*: the items that run together |
//! | `steps` | Kernels, the waits for collectives, and updates in place |
//! | `memory` | A place for every item that is stored |
//!
//! `verify` checks the result of each. If an engine can't tell a shape before it runs, the plan
//! ends there, and the rest of the function gets a plan of its own afterwards.

mod arena;
mod builder;
mod fuse;
pub mod item;
pub mod kernel;
mod lower;
pub mod matrix;
pub mod memory;
pub mod order;
pub mod origins;
mod request;
pub mod shard;
mod simplify;
pub mod split;
pub mod steps;
mod summary;
#[cfg(test)]
mod tests;
pub mod uniform;
pub mod update;
mod verify;

use std::collections::HashMap;

use self::item::Flow;
use self::memory::Placement;
pub use self::request::{Request, Surroundings};
use self::steps::Step;
pub use self::summary::Summary;
use crate::{Error, Result};

/// Verified steps. Running them relies on that for memory safety, so the fields can only be read.
#[derive(Debug)]
pub struct Plan {
    flow: Flow,
    /// With an observer, if anything was dropped.
    whole: Option<Flow>,
    steps: Vec<Step>,
    placement: Placement,
    summary: Summary,
}

impl Plan {
    pub fn new(request: &Request<'_>, surroundings: &mut dyn Surroundings) -> Result<Self> {
        let after = |pass, check: Result<(), String>| {
            check.map_err(|problem| Error::Unsound { pass, problem })
        };
        let mut flow = lower::lower(request, surroundings)?;
        after("lowering", verify::flow(&flow))?;
        let (mut earlier, mut places) = (None, Vec::new());
        if request.optimize {
            flow = simplify::merge_equal(flow);
            after("merging equal nodes", verify::flow(&flow))?;
            earlier = request.watched.map(|_| flow.items.clone());
            (flow, places) = simplify::drop_dead(flow);
            after("dropping dead nodes", verify::flow(&flow))?;
        }
        simplify::separate_results(&mut flow)?;
        after("separating the results", verify::flow(&flow))?;
        let mut units = fuse::fuse(&flow, request.optimize);
        let in_place = match request.may_overwrite() && !request.order.updates.is_empty() {
            true => update::hold_back(&flow, &mut units),
            false => HashMap::new(),
        };
        after("fusion", verify::units(&flow, &units))?;
        let mut steps = steps::steps(request, &flow, &units, in_place, surroundings.jit())?;
        let placement = memory::place(request, &flow, &mut steps)?;
        after("planning memory", verify::memory(&flow, &steps, &placement))?;
        let summary = Summary::of(&flow, &steps, &placement);
        let earlier = earlier.filter(|_| places.contains(&None));
        let whole = earlier.map(|earlier| simplify::with_dropped(&flow, earlier, &places));
        Ok(Self { flow, whole, steps, placement, summary })
    }

    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// The same, followed by the items that nothing reads, which an observer may ask to see.
    pub fn whole_flow(&self) -> &Flow {
        self.whole.as_ref().unwrap_or(&self.flow)
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    pub fn summary(&self) -> Summary {
        self.summary
    }
}
