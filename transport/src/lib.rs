//! Stores, rendezvous and tagged messages over TCP and shared memory.

pub mod launch;
pub mod net;
pub mod rendezvous;
pub mod store;
mod sys;
