//! What all groups of one rank have in common.

use std::sync::Arc;

use rankwise_transport::mesh::Mesh;
use rankwise_transport::rendezvous::Member;

use crate::Options;
use crate::carrier::Resources;
use crate::device::Backlog;
use crate::health::{ErrorLog, Pace, Registry};
use crate::monitor::Monitor;
use crate::schedule::Topology;
use crate::trace::Trace;

#[derive(Debug)]
pub(crate) struct Job {
    /// It ends before the mesh does.
    pub(crate) monitor: Monitor,
    pub(crate) mesh: Mesh,
    pub(crate) options: Options,
    pub(crate) trace: Option<Trace>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) errors: Arc<ErrorLog>,
    pub(crate) backlog: Arc<Backlog>,
    pub(crate) name: String,
}

impl Job {
    pub(crate) fn member(&self, world_rank: usize) -> &Member {
        &self.mesh.control().members()[world_rank]
    }

    /// Whether these world ranks, this one among them, all share memory. All get the same answer.
    pub(crate) fn all_share_memory(&self, members: &[usize]) -> bool {
        members.iter().all(|&member| self.mesh.offers_memory_to(member))
    }

    /// Which of these world ranks are near each other.
    pub(crate) fn topology(&self, members: &[usize]) -> Topology {
        let mut hosts: Vec<usize> = members.iter().map(|&rank| self.member(rank).host).collect();
        if !self.all_share_memory(members) && hosts.iter().all(|&host| host == hosts[0]) {
            // Over TCP, ranks of one host are as far apart as hosts are.
            hosts = (0..members.len()).collect();
        }
        Topology::new(&hosts)
    }

    /// What these world ranks have of this host.
    pub(crate) fn resources(&self, members: &[usize]) -> Resources {
        Resources {
            is_crowded: self.mesh.is_crowded(),
            lanes: self.options.threads.unwrap_or(self.mesh.own_cores()),
            domains: members.iter().map(|&rank| self.mesh.domain_of(rank)).collect(),
            pool: self.options.thread_pool,
        }
    }

    /// How a caller's thread waits on this host.
    pub(crate) fn pace(&self) -> Pace {
        if self.mesh.is_crowded() { Pace::Polite } else { Pace::Eager }
    }
}
