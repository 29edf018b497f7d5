//! The watch `drift`: replicas that should be equal are compared by their hashes.

mod exchange;
mod graph;
mod judge;
mod memo;
mod replicas;
mod share;

pub(crate) use self::graph::GraphReplicas;
pub(crate) use self::replicas::warn_if_unused;
pub use self::replicas::{Replica, Replicas};
