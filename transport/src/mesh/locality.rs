//! What ranks tell each other so that those on one host can share memory and cores.

use rankwise_settings::host::{allowed_cores, core_quota};
use rankwise_wire::{Encoder, WireRead};

use super::socket::Socket;
use crate::rendezvous::Member;
use crate::shm::{Ring, Segment};
use crate::sys::{host, os};

const MAX_FIELD_BYTES: usize = 1024;

/// This rank's offer to its neighbours on the host, made before the rendezvous.
#[derive(Debug)]
pub struct Locality {
    /// Also without shared memory, as no firewall can make it refuse while this rank lives.
    listener: Option<(Vec<u8>, Socket)>,
    shares_memory: bool,
}

pub(super) struct Survey {
    /// For each rank of this host, its local socket's name.
    pub(super) names: Vec<Option<Vec<u8>>>,
    pub(super) shares_memory: Vec<bool>,
    pub(super) crowded: bool,
}

impl Locality {
    /// Prepares to share memory if `share_memory` is set and the system allows it.
    pub fn new(share_memory: bool) -> Self {
        let listen = || {
            let name = format!("rankwise-{:032x}", u128::from_le_bytes(host::random_bytes()?));
            let listener = os::listen_local(name.as_bytes())?;
            std::io::Result::Ok((name.into_bytes(), Socket::new(listener)))
        };
        let listener = listen();
        let check = || {
            listener.as_ref().map_err(ToString::to_string)?;
            // A sandbox or a limit may deny this, and then no link should try it.
            Segment::create(Ring::BYTES).map_err(|error| error.to_string())
        };
        let complain = |error: &String| log::warn!("no shared memory, using TCP: {error}");
        let shares_memory = share_memory && check().inspect_err(complain).is_ok();
        Self { listener: listener.ok(), shares_memory }
    }

    /// The bytes to pass as the rendezvous's attachment.
    pub fn attachment(&self) -> Vec<u8> {
        let name = self.listener.as_ref().map_or(&[][..], |(name, _)| name);
        let mut encoder = Encoder::new();
        encoder.vec(name).vec(&core_mask()).vec(&[u8::from(self.shares_memory)]);
        encoder.into_bytes()
    }

    pub(super) fn survey(&self, rank: usize, members: &[Member]) -> Survey {
        let mut names = vec![None; members.len()];
        let mut shares_memory = vec![false; members.len()];
        let mut cpus = [0u8; MAX_FIELD_BYTES];
        let mut neighbours = 0;
        for ((name, shares), member) in names.iter_mut().zip(&mut shares_memory).zip(members) {
            if member.host == members[rank].host {
                neighbours += 1;
                let mut rest = &member.attachment[..];
                let mut field = || rest.recv_vec::<u8>(MAX_FIELD_BYTES).unwrap_or_default();
                *name = Some(field()).filter(|name| !name.is_empty() && self.listener.is_some());
                cpus.iter_mut().zip(field()).for_each(|(all, own)| *all |= own);
                let is_ours = member.user == members[rank].user;
                *shares = field() == [1] && is_ours && name.is_some() && self.shares_memory;
            }
        }
        // Launchers pin each rank to cores of its own, so the masks count together, unless a quota
        // leaves this rank fewer than its own.
        let quota = core_quota().filter(|&quota| quota < allowed_cores().len());
        let cores =
            quota.unwrap_or(cpus.iter().map(|byte| byte.count_ones() as usize).sum()).max(1);
        Survey { names, shares_memory, crowded: neighbours > cores }
    }

    pub(super) fn into_listener(self) -> Option<Socket> {
        self.listener.map(|(_, socket)| socket)
    }
}

/// The cores that this thread may run on, one bit each.
fn core_mask() -> Vec<u8> {
    let mut mask = Vec::new();
    for core in allowed_cores() {
        mask.resize(core / 8 + 1, 0);
        mask[core / 8] |= 1 << (core % 8);
    }
    mask
}
