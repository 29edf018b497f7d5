//! Collective operations between processes, with failures that name their rank.

#[allow(dead_code, unused_imports)]
mod reduce;

pub use reduce::ReduceOp;
