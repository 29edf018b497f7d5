//! The runtime, as its users meet it.

mod building;
mod checkpoints;
mod collectives;
mod elastic_jobs;
mod engines;
mod foreign_engine;
mod fusion;
#[cfg(feature = "cuda")]
mod gpu;
mod gradients;
#[cfg(feature = "cuda")]
mod injected;
mod observers;
mod operations;
mod optimizers;
mod random;
mod recovery;
mod replicas;
mod saving;
mod sessions;
mod sharding;
mod support;
#[cfg(feature = "cuda")]
mod two_cards;
