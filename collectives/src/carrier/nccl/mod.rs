//! Carries device buffers through NCCL, under this group's checks and deadline.
//!
//! A call queues NCCL's work on the GPU and returns. The group's thread follows it here. It first
//! meets the other ranks on the host, which compares their calls: on a mismatch NCCL hangs or gives
//! wrong data, and the failure then aborts it. The ranks meet again once their work has ended,
//! because a rank that aborts may let its peers' kernels finish with wrong data.

mod api;
mod comm;
mod communicator;
mod connect;
mod freeing;
mod loopback;
mod program;
mod replays;

use std::sync::Arc;

pub(super) use communicator::Communicator;
pub(super) use connect::connect;

use super::host::Host;
use super::interface::Context;
use super::small::all_agree;
use crate::Error;
use crate::device::{Transfer, watch};
use crate::health::Awaited;

pub(super) fn follow(
    communicator: &Communicator,
    context: &Context<'_>,
    host: &mut Host,
    transfer: &Arc<Transfer>,
) -> Result<(), Error> {
    if !transfer.is_eager {
        communicator.launch_aside(transfer.clone());
    }
    confirm(communicator, context, host, transfer)?;
    if transfer.is_captured {
        communicator.note_captured(context.call);
    }
    Ok(())
}

fn confirm(
    communicator: &Communicator,
    context: &Context<'_>,
    host: &mut Host,
    transfer: &Transfer,
) -> Result<(), Error> {
    let Context { health, call, rank, .. } = *context;
    // Where this thread is behind the GPU, one meeting does for both.
    let has_ended = transfer.has_ended();
    transfer.check_sound(call)?;
    if all_agree(host, context, has_ended)? {
        return Ok(());
    }
    let inspect = || {
        transfer.inspect();
        communicator.inspect(health)
    };
    let has_begun = || transfer.is_captured || transfer.side.reached.has_reached(transfer.tick(1));
    watch(health, call, &[Awaited::Message(rank)], has_begun, inspect)?;
    let peers = Vec::from_iter(context.peers().map(Awaited::Message));
    watch(health, call, &peers, || transfer.has_ended(), inspect)?;
    // It may have ended only because this rank has aborted it.
    transfer.check_sound(call)?;
    host.barrier(context)
}
