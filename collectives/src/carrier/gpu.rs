//! Chooses what carries a collective on device buffers.

use std::sync::Arc;

use super::host::Host;
use super::interface::Context;
#[cfg(feature = "cuda")]
use super::nccl::{self, Communicator};
use super::small::{all_agree, longest_part};
use super::staging::stage;
use crate::Error;
use crate::device::Transfer;

#[derive(Debug, Default)]
pub(crate) struct Gpu {
    #[cfg(feature = "cuda")]
    communicator: Option<Communicator>,
}

impl Gpu {
    pub(crate) fn run(
        &mut self,
        context: &Context<'_>,
        host: &mut Host,
        transfer: &Arc<Transfer>,
    ) -> Result<(), Error> {
        let longest = longest_part(host, context, &transfer.plan.collective())?;
        if transfer.suits_nccl {
            self.choose(context, host, transfer)?;
            #[cfg(feature = "cuda")]
            if let Some(communicator) = &self.communicator {
                return nccl::follow(communicator, context, host, transfer);
            }
        }
        stage(context, host, transfer, longest)
    }

    /// Has the ranks decide whether NCCL serves the group, unless they have.
    fn choose(
        &mut self,
        context: &Context<'_>,
        host: &mut Host,
        transfer: &Transfer,
    ) -> Result<(), Error> {
        if transfer.side.nccl.get().is_some() {
            return Ok(());
        }
        if all_agree(host, context, transfer.may_use_nccl)? {
            #[cfg(feature = "cuda")]
            if let Some(communicator) = nccl::connect(context, host, transfer)? {
                transfer.side.nccl.get_or_init(|| Some(communicator.launcher()));
                self.communicator = Some(communicator);
            }
        }
        transfer.side.nccl.get_or_init(|| None);
        transfer.side.announce();
        Ok(())
    }
}
