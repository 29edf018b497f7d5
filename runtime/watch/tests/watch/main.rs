//! Watches as a job uses them.

mod drift;
mod dumps;
#[cfg(feature = "cuda")]
mod gpu;
mod probes;
mod ranks;
mod support;
mod watches;
