//! What ranks tell each other so that those on one host can share memory and cores.

use std::io;
use std::ops::RangeInclusive;

use rankwise_settings::host::{Allowance, crowding, domain};
use rankwise_wire::{Encoder, WireRead};

use super::link::Fabric;
use super::socket::Socket;
use crate::rendezvous::{Member, Roster};
use crate::shm::{Domain, Ring, Segment};
use crate::sys::{host, os};

const MAX_FIELD_BYTES: usize = 1024;
const UNPINNED: Domain = [u32::MAX; 2];

/// This rank's offer to its neighbours on the host, made before the rendezvous.
#[derive(Debug)]
pub struct Locality {
    /// Also without shared memory, as no firewall can make it refuse while this rank lives.
    listener: Option<(Vec<u8>, Socket)>,
    shares_memory: bool,
    pub(super) fabric: Option<Fabric>,
}

pub(super) struct Survey {
    /// For each rank of this host, its local socket's name.
    pub(super) names: Vec<Option<Vec<u8>>>,
    pub(super) shares_memory: Vec<bool>,
    pub(super) crowded: bool,
    pub(super) own_cores: usize,
    pub(super) domains: Vec<Domain>,
}

impl Locality {
    /// Prepares to share memory if `share_memory` is set and the system allows it.
    pub fn new(share_memory: bool) -> Self {
        let listen = || {
            let name = format!("rankwise-{:032x}", u128::from_le_bytes(host::random_bytes()?));
            let listener = os::listen_local(name.as_bytes())?;
            io::Result::Ok((name.into_bytes(), Socket::new(listener)))
        };
        let listener = listen();
        let check = || {
            listener.as_ref().map_err(ToString::to_string)?;
            // A sandbox or a limit may deny this, and then no link should try it.
            Segment::create(Ring::BYTES).map_err(|error| error.to_string())
        };
        let complain = |error: &String| log::warn!("no shared memory, using TCP: {error}");
        let shares_memory = share_memory && check().inspect_err(complain).is_ok();
        Self { listener: listener.ok(), shares_memory, fabric: None }
    }

    /// Has libfabric carry the links between hosts, on `device` or else on the best one. All ranks
    /// must call it, or none. A provider over sockets listens beside the roster, on one of `ports`.
    ///
    /// In a job on one host it carries all links. But a card can be reached from outside, so such
    /// a job leaves alone one that it has not named. It fails if the job is to be encrypted.
    pub fn use_fabric(
        &mut self,
        roster: &Roster,
        device: Option<&str>,
        ports: Option<RangeInclusive<u16>>,
    ) -> io::Result<()> {
        if roster.is_encrypted {
            let reason = "its links are not encrypted, so a job with a token needs \
                RANKWISE_ENCRYPT=0 on all ranks (`rankwise run` gives every job a token)";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        self.fabric = Fabric::open(roster, device, ports)?;
        let spans_hosts = roster.members.iter().any(|member| member.host > 0);
        self.shares_memory &= spans_hosts || self.fabric.is_none();
        Ok(())
    }

    /// The bytes to pass as the rendezvous's attachment.
    pub fn attachment(&self) -> Vec<u8> {
        let name = self.listener.as_ref().map_or(&[][..], |(name, _)| name);
        let mut encoder = Encoder::new();
        let Allowance { cores, quota, cgroup } = Allowance::own();
        encoder.vec(name).vec(&to_mask(&cores)).vec(&[u8::from(self.shares_memory)]);
        encoder.value(quota.unwrap_or(0) as u64).value(cgroup);
        let [node, cache] = domain().map_or(UNPINNED, |it| [it.node as u32, it.cache as u32]);
        encoder.value(node).value(cache);
        encoder.into_bytes()
    }

    pub(super) fn survey(&self, rank: usize, members: &[Member]) -> Survey {
        let mut names = vec![None; members.len()];
        let mut shares_memory = vec![false; members.len()];
        let (mut allowances, mut domains) = (Vec::new(), vec![UNPINNED; members.len()]);
        for (peer, member) in members.iter().enumerate() {
            if member.host == members[rank].host {
                let (name, shares) = (&mut names[peer], &mut shares_memory[peer]);
                let mut rest = &member.attachment[..];
                let mut field = || rest.recv_vec::<u8>(MAX_FIELD_BYTES).unwrap_or_default();
                *name = Some(field()).filter(|name| !name.is_empty() && self.listener.is_some());
                let cores = from_mask(&field());
                let is_ours = member.user == members[rank].user;
                *shares = field() == [1] && is_ours && name.is_some() && self.shares_memory;
                let [quota, cgroup] =
                    [(); 2].map(|()| rest.recv_value::<u64>().unwrap_or_default());
                let quota = Some(quota as usize).filter(|&quota| quota > 0);
                allowances.push(Allowance { cores, quota, cgroup });
                domains[peer] = UNPINNED.map(|none| rest.recv_value().unwrap_or(none));
            }
        }
        let (crowded, own_cores) =
            (crowding(&allowances).is_some(), Allowance::own().share(&allowances));
        Survey { names, shares_memory, crowded, own_cores, domains }
    }

    pub(super) fn into_listener(self) -> Option<Socket> {
        self.listener.map(|(_, socket)| socket)
    }
}

/// One bit for each of `cores`, which ascend.
fn to_mask(cores: &[usize]) -> Vec<u8> {
    let mut mask = Vec::new();
    for core in cores {
        mask.resize(core / 8 + 1, 0);
        mask[core / 8] |= 1 << (core % 8);
    }
    mask
}

fn from_mask(mask: &[u8]) -> Vec<usize> {
    (0..8 * mask.len()).filter(|core| mask[core / 8] & (1 << (core % 8)) != 0).collect()
}
