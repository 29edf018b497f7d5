//! What a healthy process group does: every operation against a serial reference, and the rest of
//! its interface.

mod arguments;
mod buffers;
mod bytes;
mod closing;
mod cluster;
mod compression;
mod concatenated;
#[path = "../support/fabric.rs"]
mod fabric;
#[cfg(feature = "cuda")]
#[path = "../support/graph.rs"]
mod graph;
mod huge;
mod interruption;
mod memory;
mod messages;
#[path = "../support/mirror.rs"]
mod mirror;
#[cfg(feature = "cuda")]
mod nccl;
mod numbers;
mod operations;
mod pinning;
mod pressure;
mod streams;
mod subgroups;
mod tasks;
mod threads;
mod update;
mod user_code;
mod work;
