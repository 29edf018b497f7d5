//! What happens when ranks die, freeze, lag or disagree, shown with real processes.
//!
//! Unless a test says otherwise, it has four ranks and rank 2 is at fault.

mod aborts;
mod chaos;
mod common;
mod deaths;
#[path = "../support/fabric.rs"]
mod fabric;
mod forks;
#[cfg(feature = "cuda")]
#[path = "../support/graph.rs"]
mod graph;
mod growth;
mod harness;
mod lateness;
mod leaks;
mod leaving;
mod limits;
#[path = "../support/mirror.rs"]
mod mirror;
mod mismatches;
#[cfg(feature = "cuda")]
mod nccl;
mod pauses;
mod rdma;
mod recovery;
mod seeing;
mod shared_memory;
mod sites;
mod start_up;
mod strangers;
mod streams;
mod tampering;
