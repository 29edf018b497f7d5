//! Runs the library's real schedules on thousands of imaginary ranks, in one thread.
//!
//! A run checks every step and result, reports a deadlock, counts the bytes on each host's link and
//! predicts the time. The same [`Simulation`] always gives the same outcome.
//!
//! ```
//! use rankwise_collectives::simulator::{Link, Operation, Simulation};
//!
//! // Two hosts with two ranks each, and 1 MiB.
//! let mut simulation = Simulation::new(vec![0, 0, 1, 1], Operation::AllReduce { len: 1 << 20 });
//! simulation.network = Link::gigabits(1.0);
//! let report = simulation.run()?;
//! assert_eq!(report.sent_bytes, [1 << 20, 1 << 20]);
//! println!("{} should take {:?}", report.algorithm, report.time);
//! # Ok::<(), rankwise_collectives::simulator::Failure>(())
//! ```

mod engine;
mod memory;
mod network;
mod operation;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use network::Link;
pub use operation::Operation;

use crate::Algorithm;
use crate::schedule::{self, Elements, Step, Topology, cost, tuning};
use operation::Plan;

/// An operation, and the cluster that it runs on. Start from [`new`](Self::new) and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Simulation {
    /// A label for each rank. Ranks with equal labels share a host, and its link.
    pub hosts: Vec<usize>,
    /// What the ranks do.
    pub operation: Operation,
    /// By default, the family that a process group would choose.
    pub algorithm: Option<Algorithm>,
    /// 1, 2, 4 (the default) or 8 bytes.
    pub element_size: usize,
    /// Whether the elements are `f16` or `bf16`, whose partial sums travel as `f32`. It needs an
    /// `element_size` of 2.
    pub half_precision: bool,
    /// The usual length of a message: a multiple of 8, at most 512 KiB. By default, the library's.
    pub piece_bytes: usize,
    /// Each host's full-duplex link to a switch that is never the bottleneck.
    pub network: Link,
    /// Each rank's way to the others on its host.
    pub shared_memory: Link,
    /// How fast a rank copies and reduces.
    pub memory_bytes_per_second: f64,
    /// How much one rank can send another before that one asks for it. The default is 0.
    pub buffer_bytes: usize,
    /// Steps and messages are held up at random for at most this long. The default is 0.
    pub max_delay: Duration,
    /// Decides the random delays.
    pub seed: u64,
    /// Whether to carry values and check the results, as by default. That takes 12 bytes of memory
    /// for each element on each rank, so turn it off to time long tensors on many ranks.
    pub check_results: bool,
}

/// What a run found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The family that ran.
    pub algorithm: Algorithm,
    /// From a common start until the last rank is done.
    pub time: Duration,
    /// Messages between all ranks, within hosts too.
    pub messages: u64,
    /// The bytes that left each host. Hosts are in the order of their lowest ranks.
    pub sent_bytes: Vec<u64>,
    /// The bytes that entered each host.
    pub received_bytes: Vec<u64>,
}

/// Why a run failed. Anything but [`Invalid`](Self::Invalid) is a bug in a schedule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The simulation's settings make no sense.
    #[error("invalid simulation: {0}")]
    Invalid(String),
    /// No rank can go on, and some are not done.
    #[error("deadlock of {stuck} ranks: rank {rank} waits for {waiting_for}")]
    Deadlock {
        /// How many ranks are not done.
        stuck: usize,
        /// The lowest of them.
        rank: usize,
        /// Its oldest pending transfer.
        waiting_for: String,
    },
    /// A step broke a rule of the execution model.
    #[error("rank {rank}, {step}: {problem}")]
    BadStep {
        /// Whose step it was.
        rank: usize,
        /// The step.
        step: String,
        /// The rule.
        problem: &'static str,
    },
    /// An output is wrong, or would not have the promised bits.
    #[error("rank {rank}, element {element}: {problem}")]
    WrongResult {
        /// Whose output it is.
        rank: usize,
        /// The first wrong element.
        element: usize,
        /// What is wrong with it.
        problem: &'static str,
    },
}

/// Gives the steps of a rank to a sink.
type Schedule<'a> = &'a dyn Fn(usize, &mut dyn FnMut(Step));

impl Simulation {
    /// A simulation with the links that the library assumes when it chooses an algorithm.
    pub fn new(hosts: Vec<usize>, operation: Operation) -> Self {
        Self {
            hosts,
            operation,
            algorithm: None,
            element_size: 4,
            half_precision: false,
            piece_bytes: tuning::PIECE_BYTES,
            network: Link::assumed(cost::NETWORK),
            shared_memory: Link::assumed(cost::SHARED_MEMORY),
            memory_bytes_per_second: 1.0 / cost::MEMORY_PER_BYTE,
            buffer_bytes: 0,
            max_delay: Duration::ZERO,
            seed: 0,
            check_results: true,
        }
    }

    /// Runs the operation once. The work grows with the number of messages, which for a ring or a
    /// pairwise exchange is the square of the number of ranks.
    ///
    /// # Errors
    /// See [`Failure`].
    pub fn run(&self) -> Result<Report, Failure> {
        let (plan, topology) = self.plan()?;
        let elements = self.elements();
        let choose = || schedule::choose(&plan.collective(0), &topology, elements);
        let algorithm = self.algorithm.unwrap_or_else(choose);
        engine::run(self, &plan, &topology, algorithm, &|rank, sink| {
            let (collective, piece) = (plan.collective(rank), self.piece_bytes);
            schedule::emit_in_pieces(
                &collective,
                algorithm,
                &topology,
                rank,
                elements,
                piece,
                sink,
            );
        })
    }

    fn elements(&self) -> Elements {
        use Operation::{AllReduce, Reduce, ReduceScatter};
        let reduces =
            matches!(self.operation, AllReduce { .. } | Reduce { .. } | ReduceScatter { .. });
        Elements { size: self.element_size, widen: self.half_precision && reduces }
    }

    fn plan(&self) -> Result<(Plan<'_>, Topology), Failure> {
        let (ranks, size, piece) = (self.hosts.len(), self.element_size, self.piece_bytes);
        let (most_ranks, largest_piece) = (schedule::MAX_RANKS, tuning::MAX_PIECE_BYTES);
        require((1..=most_ranks).contains(&ranks), || {
            format!("{ranks} ranks is not from 1 to {most_ranks}")
        })?;
        require([1, 2, 4, 8].contains(&size), || format!("no element has {size} bytes"))?;
        require(!self.half_precision || size == 2, || {
            format!("half precision has 2 bytes, not {size}")
        })?;
        require(tuning::is_valid_piece(piece), || {
            format!("a piece of {piece} bytes is not a multiple of 8 from 8 to {largest_piece}")
        })?;
        let links = [self.network, self.shared_memory].map(|link| link.bytes_per_second);
        for rate in links.into_iter().chain([self.memory_bytes_per_second]) {
            require(rate > 0.0, || format!("{rate} bytes a second is not positive"))?;
        }
        Ok((Plan::new(&self.operation, ranks, size)?, Topology::new(&self.hosts)))
    }
}

fn require(condition: bool, problem: impl FnOnce() -> String) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(Failure::Invalid(problem())) }
}
