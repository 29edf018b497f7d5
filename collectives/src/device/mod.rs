//! Operations on buffers that a stream orders, such as a GPU's.
//!
//! A checked collective becomes a [`Transfer`], which is carried in one of two ways.
//!
//! - *Directly*, by NCCL. The caller's thread queues it on the GPU and returns. The group's thread
//!   compares the ranks' calls beside the stream, and reports how the operation has ended.
//! - *Staged*: it is cut into pieces, which go through pinned memory and the host's carrier.
//!   Nothing here knows CUDA, so the CPU's stream runs the same code.
//!
//! One rule keeps this free of deadlocks. Streams may share a hardware queue, and a driver call
//! may wait for every stream. So once a stream waits for the host, the thread that is to release it
//! must need no driver call. Hence the thread that runs a transfer submits each copy only when it
//! can go ahead, and no stream waits for the host. If a caller wants its stream to wait, that
//! caller first *commits* the transfer: it submits all that remains, of earlier transfers too, in
//! an order that could run serially. The running thread then only reads and writes counters.
//! NCCL's kernels wait for other ranks, so earlier transfers are committed before those too.
//!
//! A stream that waits for a transfer *trusts* it: CUDA can't hold the stream back if the transfer
//! fails. The [`Ledger`](ledger::Ledger) sees to it that nothing that follows looks successful.

mod direct;
#[cfg(feature = "cuda")]
mod exit;
mod held;
mod ledger;
mod nccl_codes;
mod operands;
mod order;
mod side_stream;
mod transfer;
mod watch;

#[cfg(feature = "cuda")]
pub(crate) use direct::{Addresses, Direct};
#[cfg(feature = "cuda")]
pub(crate) use exit::call_at_exit;
pub(crate) use held::Held;
#[cfg(feature = "cuda")]
pub(crate) use nccl_codes::{NcclOp, nccl_codes};
pub(crate) use operands::{Operand, Operands};
pub(crate) use side_stream::SideStream;
pub(crate) use transfer::{Backlog, Request, Transfer, UNPREPARED};
pub(crate) use watch::{Prober, device_failure, watch};
