//! Carries device buffers through NCCL, under this group's checks and deadline.
//!
//! A barrier on the host comes first, so that NCCL never sees calls that differ. Another comes last,
//! because a rank that aborts may let its peers' kernels finish with wrong data.

mod api;
mod communicator;
mod connect;
mod program;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use communicator::Communicator;
use communicator::failure;
pub(super) use connect::connect;

use super::host::Host;
use super::interface::{Carrier, Context};
use crate::Error;
use crate::device::{Transfer, watch};
use crate::health::Awaited;

/// An error of NCCL's waits this long for the control channel to name a rank that caused it.
const EXPLANATION_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Nccl<'a> {
    pub(super) host: &'a mut Host,
    pub(super) communicator: &'a Communicator,
}

impl Carrier<&Arc<Transfer>> for Nccl<'_> {
    fn run(&mut self, context: &Context<'_>, transfer: &Arc<Transfer>) -> Result<(), Error> {
        self.host.barrier(context)?;
        transfer.commit_earlier(context.call)?;
        self.communicator.launch(transfer.clone());
        Ok(())
    }

    fn complete(&mut self, context: &Context<'_>, transfer: &Arc<Transfer>) -> Result<(), Error> {
        let peers = Vec::from_iter(context.peers().map(Awaited::Message));
        self.wait(context, transfer, transfer.tick(1), &[Awaited::Message(context.rank)])?;
        self.wait(context, transfer, transfer.last_tick(), &peers)?;
        self.host.barrier(context)
    }
}

impl Nccl<'_> {
    fn wait(
        &self,
        context: &Context<'_>,
        transfer: &Transfer,
        tick: u32,
        awaited: &[Awaited],
    ) -> Result<(), Error> {
        let (mut failed_at, is_there) = (None, || transfer.side.reached.has_reached(tick));
        watch(context.health, context.call, awaited, is_there, || {
            match self.communicator.inspect() {
                Some(error)
                    if failed_at.get_or_insert_with(Instant::now).elapsed() > EXPLANATION_LIMIT =>
                {
                    Err(failure(transfer, error))
                }
                _ => {
                    transfer.inspect();
                    Ok(())
                }
            }
        })
    }
}
