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
//!
//! The checks are that every contribution is counted once, that all ranks sum in the same order,
//! that half precision is rounded once, and that no step writes what it must not or reads what was
//! never written.
//!
//! In the prediction, a host's ranks share one full-duplex link to a switch that is never the
//! bottleneck. Rates are of payload. Packet headers, TCP's congestion control and competition for
//! cores are left out. `cargo xtask bench link-prediction` measures the error, and an example
//! prints the prediction for each family:
//!
//! ```sh
//! cargo run --release -p rankwise-collectives --features simulator --example simulate -- \
//!     --shapes 4x1,64x8 --sizes 8,1M,25M --gigabits 10
//! ```

mod engine;
mod memory;
mod network;
mod operation;
mod outcome;
mod simulation;
#[cfg(test)]
mod tests;

pub use network::Link;
pub use operation::Operation;
pub use outcome::{Failure, Report};
pub use simulation::Simulation;

use crate::schedule;

impl Simulation {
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
            let (collective, piece) = (self.collective(&plan, rank), self.piece_bytes);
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
}
