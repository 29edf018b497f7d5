//! Collectives as nodes. A graph names its groups, and a session is given them.

use rankwise_collectives::ReduceOp;
use rankwise_devices::DType;

use super::operation::Operation;
use super::{Collective, Graph, Value};

/// The name of the group that collectives use unless they name another.
pub const WORLD: &str = "world";

impl Value {
    /// Any collective, in the group of this name.
    ///
    /// Its gradient is that of the sum of all ranks' objectives.
    ///
    /// Collectives start in the order of their distance from the inputs, so a backward pass starts
    /// the last layer's first. The first node that reads a result waits for it, and other nodes
    /// overlap it. Each collective is an operation of its own: to send many small tensors as one,
    /// [`concat`](crate::Graph::concat) them.
    #[track_caller]
    pub fn collective(&self, kind: Collective, group: &str) -> Self {
        self.then(Operation::Collective { kind, group: group.into() }, &[])
    }

    /// The reduction over all ranks.
    #[track_caller]
    pub fn all_reduce(&self, op: ReduceOp) -> Self {
        self.collective(Collective::AllReduce(op), WORLD)
    }

    /// The value that rank `root` has.
    #[track_caller]
    pub fn broadcast_from(&self, root: usize) -> Self {
        self.collective(Collective::Broadcast(root), WORLD)
    }

    /// All ranks' values, joined along the first axis.
    #[track_caller]
    pub fn all_gather(&self) -> Self {
        self.collective(Collective::AllGather, WORLD)
    }

    /// This rank's part of the reduction, which is split evenly along the first axis.
    #[track_caller]
    pub fn reduce_scatter(&self, op: ReduceOp) -> Self {
        self.collective(Collective::ReduceScatter(op), WORLD)
    }

    /// Sends part `r` of the first axis to rank `r`, and takes that rank's part in its place.
    #[track_caller]
    pub fn all_to_all(&self) -> Self {
        self.collective(Collective::AllToAll, WORLD)
    }
}

impl Graph {
    /// This process's rank in a group, as a number of `dtype`.
    #[track_caller]
    pub fn rank(&self, group: &str, dtype: DType) -> Value {
        self.add(Operation::Rank(group.into(), self.number(dtype)), &[])
    }

    /// The size of a group, as a number of `dtype`.
    #[track_caller]
    pub fn ranks(&self, group: &str, dtype: DType) -> Value {
        self.add(Operation::Ranks(group.into(), self.number(dtype)), &[])
    }
}
