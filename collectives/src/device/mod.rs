//! Operations on buffers that a stream orders, such as a GPU's.
//!
//! A checked collective becomes a [`Transfer`] on its group's [`SideStream`]. There either NCCL
//! carries it, or it is *staged*: cut into pieces, which go through pinned memory and the host's
//! carrier. Nothing here knows CUDA, so the CPU's stream runs the same code.
//!
//! One rule keeps this free of deadlocks. Streams may share a hardware queue, and a driver call
//! may wait for every stream. So once a stream waits for the host, the thread that is to release it
//! must need no driver call. Hence the thread that runs a transfer submits each copy only when it
//! can go ahead, and no stream waits for the host. If a caller wants its stream to wait, that
//! caller first *commits* the transfer: it submits all that remains, of earlier transfers too, in
//! an order that could run serially. The running thread then only reads and writes counters.
//! NCCL's kernels wait for other ranks, so earlier transfers are committed before those too.

mod held;
mod nccl_codes;
mod operands;
mod side_stream;
mod transfer;
mod watch;

pub(crate) use held::Held;
#[cfg(feature = "cuda")]
pub(crate) use nccl_codes::nccl_codes;
pub(crate) use operands::{Operand, Operands};
pub(crate) use side_stream::SideStream;
pub(crate) use transfer::{Backlog, Transfer};
pub(crate) use watch::{Prober, device_failure, watch};
