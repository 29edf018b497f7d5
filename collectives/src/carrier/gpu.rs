//! Chooses what carries a collective on device buffers.

use std::sync::Arc;

use super::host::Host;
use super::interface::{Carrier, Context};
#[cfg(feature = "cuda")]
use super::nccl::{self, Communicator, Nccl};
use super::small::{all_agree, longest_part};
use super::staging::Staging;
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
        if transfer.suits_nccl && self.uses_nccl(context, host, transfer)? {
            #[cfg(feature = "cuda")]
            {
                let communicator = self.communicator.take().ok_or(Error::Closed)?;
                // The abort, as the communicator drops, waits for streams that may be waiting for this.
                carry(Nccl { host, communicator: &communicator }, context, transfer)
                    .inspect_err(|_| transfer.release())?;
                self.communicator = Some(communicator);
                return Ok(());
            }
        }
        carry(Staging { inner: host, longest }, context, transfer)
    }

    /// Says whether NCCL serves the group, which the ranks decide when it first matters.
    fn uses_nccl(
        &mut self,
        context: &Context<'_>,
        host: &mut Host,
        transfer: &Transfer,
    ) -> Result<bool, Error> {
        if let Some(&uses_nccl) = transfer.side.uses_nccl.get() {
            return Ok(uses_nccl);
        }
        let uses_nccl = all_agree(host, context, transfer.may_use_nccl)?;
        #[cfg(feature = "cuda")]
        let uses_nccl = uses_nccl && {
            self.communicator = nccl::connect(context, host, transfer)?;
            self.communicator.is_some()
        };
        transfer.side.uses_nccl.get_or_init(|| uses_nccl);
        transfer.side.announce();
        Ok(uses_nccl)
    }
}

fn carry<'a>(
    mut carrier: impl Carrier<&'a Arc<Transfer>>,
    context: &Context<'_>,
    transfer: &'a Arc<Transfer>,
) -> Result<(), Error> {
    carrier.run(context, transfer)?;
    carrier.complete(context, transfer)
}
