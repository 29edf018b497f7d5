//! What ranks tell each other so that those on one host can share memory and cores.

use rankwise_wire::{Encoder, WireRead};

use super::socket::Socket;
use crate::rendezvous::Member;
use crate::shm::Segment;
use crate::sys::{host, os};

const MAX_FIELD_BYTES: usize = 1024;

/// This rank's offer to its neighbours on the host, made before the rendezvous.
#[derive(Debug)]
pub struct Locality {
    listener: Option<(Vec<u8>, Socket)>,
}

pub(super) struct Survey {
    /// For each rank that memory can be shared with, its local socket's name.
    pub(super) names: Vec<Option<Vec<u8>>>,
    pub(super) crowded: bool,
}

impl Locality {
    /// Prepares to share memory if `share_memory` is set and the system allows it.
    pub fn new(share_memory: bool) -> Self {
        let listen = || {
            // A sandbox may deny this, and then no link should try it.
            Segment::create(1)?;
            let name = format!("rankwise-{:032x}", u128::from_le_bytes(host::random_bytes()?));
            let listener = os::listen_local(name.as_bytes())?;
            std::io::Result::Ok((name.into_bytes(), Socket::new(listener)))
        };
        let listener = share_memory.then(listen).and_then(|result| {
            result.inspect_err(|error| log::warn!("no shared memory, using TCP: {error}")).ok()
        });
        Self { listener }
    }

    /// The bytes to pass as the rendezvous's attachment.
    pub fn attachment(&self) -> Vec<u8> {
        let name = self.listener.as_ref().map_or(&[][..], |(name, _)| name);
        let mut encoder = Encoder::new();
        encoder.vec(name).vec(&os::cpu_mask());
        encoder.into_bytes()
    }

    pub(super) fn survey(&self, rank: usize, members: &[Member]) -> Survey {
        let mut names = vec![None; members.len()];
        let mut cpus = [0u8; MAX_FIELD_BYTES];
        let mut neighbours = 0;
        for (name, member) in names.iter_mut().zip(members) {
            if member.host == members[rank].host {
                neighbours += 1;
                let mut rest = &member.attachment[..];
                let mut field = || rest.recv_vec::<u8>(MAX_FIELD_BYTES).unwrap_or_default();
                *name = Some(field()).filter(|name| !name.is_empty() && self.listener.is_some());
                cpus.iter_mut().zip(field()).for_each(|(all, own)| *all |= own);
            }
        }
        // Launchers pin each rank to cores of its own, so the masks count together. The standard
        // library's figure falls below this rank's own mask only under a cgroup quota.
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        let own = count_bits(&os::cpu_mask());
        let cores = if own == allowed { count_bits(&cpus) } else { allowed };
        Survey { names, crowded: neighbours > cores }
    }

    pub(super) fn into_listener(self) -> Option<Socket> {
        self.listener.map(|(_, socket)| socket)
    }
}

fn count_bits(mask: &[u8]) -> usize {
    mask.iter().map(|byte| byte.count_ones() as usize).sum()
}
