//! What a library that moves data between devices by itself must do.
#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "NCCL is the only one"))]

use std::fmt::Debug;

use rankwise_devices::Stream;

use super::operands::Operand;
use crate::operation::{Plan, Slice};

/// Where a plan's buffers lie.
#[derive(Debug)]
pub(crate) struct Addresses {
    /// `None` for an operation in place.
    pub(super) inputs: Option<Vec<Operand>>,
    pub(super) outputs: Vec<Operand>,
}

impl Addresses {
    /// The address of a slice of the plan's sources.
    pub(crate) fn source(&self, slice: &Slice) -> *mut u8 {
        let tensors = self.inputs.as_ref().unwrap_or(&self.outputs);
        tensors[slice.tensor].pointer().wrapping_add(slice.bytes.start)
    }

    /// The address of a slice of its targets.
    pub(crate) fn target(&self, slice: &Slice) -> *mut u8 {
        self.outputs[slice.tensor].pointer().wrapping_add(slice.bytes.start)
    }
}

/// Both methods say whether they have succeeded. If not, the group is about to fail. They may wait
/// for peers, until the group fails.
///
/// The buffers must stay until the stream has passed the operation.
pub(crate) trait Direct: Debug + Send + Sync {
    /// Queues a collective on `stream`.
    fn launch(&self, plan: &Plan, addresses: &Addresses, stream: &Stream) -> bool;

    /// Adds a collective to the graph that `stream` is captured in.
    fn capture(&self, plan: &Plan, addresses: &Addresses, stream: &Stream) -> bool;
}
