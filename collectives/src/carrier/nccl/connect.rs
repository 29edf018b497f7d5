//! How a group's ranks decide on NCCL, and join its communicator.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rankwise_devices::Device;

use super::api::{Api, UniqueId};
use super::communicator::Communicator;
use super::loopback;
use crate::Error;
use crate::call::digest;
use crate::carrier::small::{all_agree, all_gather_words, broadcast_words};
use crate::carrier::{Context, Host};
use crate::device::Transfer;

const LONGEST_NAP: Duration = Duration::from_millis(20);

/// Makes the group's communicator if the ranks can. Either all get one or none does.
pub(crate) fn connect(
    context: &Context<'_>,
    host: &mut Host,
    transfer: &Transfer,
) -> Result<Option<Communicator>, Error> {
    let Some(api) = agree_on_library(context, host, transfer)? else { return Ok(None) };
    transfer.commit_earlier(context.call)?;
    let id = if context.rank == 0 { api.unique_id() } else { Ok(UniqueId([0; 128])) };
    let all_have_one = all_agree(host, context, id.is_ok())?;
    let Some(mut id) = id.inspect_err(|it| going_without(it)).ok().filter(|_| all_have_one) else {
        return Ok(None);
    };
    let words = bytemuck::cast::<_, [u64; 16]>(id.0);
    let words = broadcast_words(host, context, 0, words.into())?;
    id.0.copy_from_slice(bytemuck::cast_slice(&words));
    let communicator = Communicator::start(api, id, (context.rank, context.size), transfer)?;
    Ok(wait_until_joined(context, host, &communicator)?.then_some(communicator))
}

/// NCCL, if every rank has a GPU of its own and the same version.
fn agree_on_library(
    context: &Context<'_>,
    host: &mut Host,
    transfer: &Transfer,
) -> Result<Option<&'static Api>, Error> {
    let uuid = Device::of(&transfer.side.stream).uuid().unwrap_or_default();
    let [low, high] = bytemuck::cast::<_, [u64; 2]>(uuid);
    // NCCL lets ranks share a card if this tells it that they are on different hosts.
    let host_id = std::env::var_os("NCCL_HOSTID").unwrap_or_default().into_encoded_bytes();
    let card = [low, high, digest(host_id.into_iter().map(u64::from))];
    let cards = all_gather_words(host, context, &card)?;
    if cards.chunks(card.len()).collect::<BTreeSet<_>>().len() < context.size {
        log::info!("going without NCCL, since ranks share a GPU");
        return Ok(None);
    }
    let ours = Api::get().map_err(str::to_owned).and_then(|api| confine(context).map(|()| api));
    let version = ours.as_ref().map_or(0, |api| api.version) as u64;
    let dissent = all_gather_words(host, context, &[version])?.iter().position(|&it| it != version);
    let reason = match (ours, dissent) {
        (Ok(api), None) => return Ok(Some(api)),
        (Ok(_), Some(peer)) => {
            format!("rank {} can't use it, or has another version", context.health.members[peer])
        }
        (Err(reason), _) => reason,
    };
    if context.rank == 0 && context.size > 1 {
        going_without(&reason);
    }
    Ok(None)
}

fn confine(context: &Context<'_>) -> Result<(), String> {
    let hosts = context.health.hosts_of_job();
    let spans_hosts =
        context.health.members.iter().any(|&it| hosts[it] != hosts[context.health.rank()]);
    // The launcher's other ranks may use NCCL through another library, which shares the setting.
    let launched = std::env::var("WORLD_SIZE").ok().and_then(|it| it.trim().parse().ok());
    let is_whole = launched.is_none_or(|size: usize| size <= hosts.len());
    loopback::confine(is_whole && hosts.iter().all(|&it| it == hosts[0]), spans_hosts)
}

/// The ranks keep voting meanwhile, since one that NCCL refuses leaves the others waiting in it.
fn wait_until_joined(
    context: &Context<'_>,
    host: &mut Host,
    communicator: &Communicator,
) -> Result<bool, Error> {
    let (health, began) = (context.health, Instant::now());
    let paused = health.paused_time();
    loop {
        let waited = began.elapsed().saturating_sub(health.paused_time() - paused);
        let is_overdue = waited > health.timeout() && !communicator.is_ready();
        let problem = communicator.error().or(is_overdue.then_some("it did not start in time"));
        problem.into_iter().for_each(going_without);
        if !all_agree(host, context, problem.is_none())? {
            return Ok(false);
        } else if all_agree(host, context, communicator.is_ready())? {
            return Ok(true);
        }
        std::thread::sleep((waited / 8).min(LONGEST_NAP));
    }
}

fn going_without(reason: &str) {
    crate::warn(format_args!(
        "data between GPUs goes through the host, for want of NCCL: {reason}. RANKWISE_NCCL=0 silences this"
    ));
}
