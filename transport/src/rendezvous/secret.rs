//! A random secret for a job that has no token, passed on by its launcher.

use std::ffi::CStr;
use std::sync::Mutex;

use super::RendezvousError;
use super::participant::{Participant, random};
use crate::launch::{LaunchError, Messenger};

/// All groups of this process use the first secret that its launcher passed on.
static FIRST: Mutex<Option<String>> = Mutex::new(None);

/// Takes a secret that came with the store's address.
pub(super) fn adopt(me: &Participant, secret: String) {
    crate::lock(&FIRST).get_or_insert_with(|| secret.clone());
    me.use_secret(secret);
}

pub(super) fn make() -> Result<String, RendezvousError> {
    Ok(format!("{:032x}", u128::from_be_bytes(random()?)))
}

/// Passes rank 0's `text` to all ranks, and reports a long wait for them.
pub(super) fn broadcast(
    me: &Participant,
    messenger: &Messenger,
    topic: &'static CStr,
    text: String,
) -> Result<String, LaunchError> {
    messenger.broadcast(topic, text, me.deadline, || {
        if me.progress.is_report_due() {
            let hint = format!("{messenger} cannot say which are missing");
            me.progress.report(&format!("all {} ranks", me.claim.size), &hint);
        }
        me.progress.next_report()
    })
}

/// For a store on the network whose address all ranks know already.
///
/// PMI-1 is left alone: a process has one session, which an MPI library may need.
pub(super) fn share_through_pmix(me: &Participant) -> Result<(), RendezvousError> {
    if me.config.token.is_some() || !me.identity.is_pmix_job {
        return Ok(());
    }
    let mut first = crate::lock(&FIRST);
    if first.is_none() {
        *first = match broadcast(me, &Messenger::Pmix, c"rankwise.secret", make()?) {
            Ok(secret) => Some(secret),
            // As in a container without the library, which is what MASTER_ADDR is set for.
            Err(LaunchError::Messenger { reason, .. }) => {
                if me.rank() == 0 {
                    (me.config.warn)(format_args!(
                        "PMIx cannot give this job a secret ({reason}), so set RANKWISE_TOKEN"
                    ));
                }
                Some(String::new())
            }
            Err(error) => return Err(error.into()),
        };
    }
    me.use_secret(first.clone().unwrap_or_default());
    Ok(())
}
