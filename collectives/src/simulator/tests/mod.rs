//! Tests of the simulator, and of the schedules by means of it.

mod compression;
mod detection;
mod leaders;
mod long_links;
mod performance;
mod schedules;

use super::{Operation, Report, Simulation};
use crate::Algorithm;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// `hosts` hosts with `each` consecutive ranks.
fn grid(hosts: usize, each: usize) -> Vec<usize> {
    (0..hosts * each).map(|rank| rank / each).collect()
}

/// Hosts with these numbers of consecutive ranks.
fn hosts_of(widths: &[usize]) -> Vec<usize> {
    widths.iter().enumerate().flat_map(|(host, &width)| vec![host; width]).collect()
}

/// The five operations that have several algorithms, on about `len` bytes.
fn shaped_operations(ranks: usize, len: usize) -> [Operation; 5] {
    let (parts, root) = (vec![(len / ranks).next_multiple_of(4).max(4); ranks], ranks / 2);
    [
        Operation::AllReduce { len },
        Operation::Broadcast { len, root },
        Operation::Reduce { len, root },
        Operation::AllGather { parts: parts.clone() },
        Operation::ReduceScatter { parts },
    ]
}

/// A simulation that carries no values.
fn timing(hosts: &[usize], operation: &Operation, algorithm: Option<Algorithm>) -> Simulation {
    let simulation = Simulation::new(hosts.to_vec(), operation.clone());
    Simulation { algorithm, check_results: false, ..simulation }
}

#[track_caller]
fn passes(simulation: &Simulation) -> Report {
    simulation.run().unwrap_or_else(|failure| panic!("{failure} in {simulation:?}"))
}
