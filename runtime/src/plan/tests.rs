//! The verifier refuses plans that have been broken on purpose.

use rankwise_devices::{DType, Layout};

use super::steps::Task;
use std::collections::BTreeMap;

use rankwise_jit::Jit;

use super::order::Order;
use super::*;
use crate::Graph;
use crate::engine::Needs;
use crate::{Fault, Node};

struct TwoRanks(Jit);

impl Surroundings for TwoRanks {
    fn jit(&self) -> &Jit {
        &self.0
    }

    fn membership(&self, _: &str) -> Result<(usize, usize), Fault> {
        Ok((0, 2))
    }

    fn prepare(&mut self, _: &Node, _: &[&[usize]]) -> Result<Needs, Fault> {
        unreachable!("the graph has no engine")
    }
}

/// A kernel, the start of a collective, two products, the wait, and a kernel.
fn plan() -> Plan {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [4, 4]);
    let y = x.exp().all_to_all() + x.matmul(&x).matmul(&x);
    graph.define("f", &[("y", &y)], &[]).unwrap();
    let graph = &*graph.definition();
    let (function, shapes) = (&graph.functions[0], &BTreeMap::new());
    let order = &Order::new(graph, function);
    let request =
        Request { graph, function, order, start: 0, shapes, optimize: true, watched: None };
    let mut options = rankwise_jit::Options::default();
    options.interpret = true;
    let plan = Plan::new(&request, &mut TwoRanks(Jit::new(options).unwrap())).unwrap();
    assert!(matches!((&plan.steps[1].task, &plan.steps[4].task), (Task::Start, Task::Finish)));
    plan
}

#[test]
fn memory_that_is_shared_too_early_is_found() {
    // The second product would overwrite what a collective reads, what it writes, or its own operand.
    for victim in 0..3 {
        let Plan { flow, steps, mut placement, .. } = plan();
        placement.places[steps[3].item()] = placement.places[steps[victim].item()];
        assert!(
            verify::memory(&flow, &steps, &placement).unwrap_err().contains("not in its place")
        );
    }
    let Plan { flow, mut steps, placement, .. } = plan();
    steps.swap(4, 5);
    assert!(verify::memory(&flow, &steps, &placement).unwrap_err().contains("in flight"));
}

#[test]
fn wrong_orders_and_shapes_are_found() {
    let Plan { mut flow, steps, .. } = plan();
    let mut units = fuse::fuse(&flow, true);
    units.swap(2, 3);
    assert!(verify::units(&flow, &units).unwrap_err().contains("before an operand"));
    flow.items[steps[2].item()].layout = Layout::contiguous(&[4, 5]).unwrap();
    assert!(verify::flow(&flow).unwrap_err().contains("doesn't fit its operands"));
}
