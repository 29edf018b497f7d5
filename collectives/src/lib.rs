//! Collective operations between processes, with failures that name their rank.

#[allow(dead_code, unused_imports)]
mod reduce;
#[allow(dead_code, unused_imports)]
mod schedule;
#[cfg(any(test, feature = "simulator"))]
pub mod simulator;

pub use reduce::ReduceOp;
pub use schedule::{Algorithm, UnknownAlgorithm};
