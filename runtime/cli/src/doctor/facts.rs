//! What each rank can see for itself.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::Result;
use rankwise_collectives::ProcessGroup;
use rankwise_settings::host::{self, Allowance};
use rankwise_transport::cipher;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::fabric::Fabric;
use super::gpus::Gpus;
use crate::group;

/// Sixteen hexadecimal digits are 64 bits, and a shorter text is seldom random.
const SHORTEST_TOKEN: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    pub host: String,
    pub cores: Vec<usize>,
    /// How many cores' worth of time the cgroup allows, and which cgroup that is.
    pub core_quota: Option<usize>,
    pub cgroup: u64,
    pub descriptor_limit: Option<u64>,
    /// Every `RANKWISE_*` variable, but for the token's value.
    pub variables: BTreeMap<String, String>,
    /// How many tasks the surrounding Slurm job has.
    pub slurm_tasks: Option<usize>,
    pub gpus: Gpus,
    pub fabric: Fabric,
    /// Whether libfabric takes the place of TCP.
    pub uses_fabric: bool,
    pub address: Option<SocketAddr>,
    /// Whether it reaches some rank of its own host by TCP.
    pub has_tcp_neighbour: bool,
    pub has_short_token: bool,
    /// In bytes a second, if the job is encrypted.
    pub cipher_speed: Option<f64>,
}

impl Facts {
    /// All that is known before the group forms.
    pub fn collect() -> Self {
        let Allowance { cores, quota, cgroup } = Allowance::own();
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok().filter(|name| rankwise_settings::is_ours(name))?;
            // That is no setting, and it holds a secret.
            if name == rankwise_settings::launcher::CHANNEL.name() {
                return None;
            }
            let value = value.to_string_lossy();
            let shown = if is_shown(&name) { value.trim() } else { "(hidden)" };
            (!value.trim().is_empty()).then(|| (name, shown.to_owned()))
        });
        Self {
            host: host::name(),
            cores,
            core_quota: quota,
            cgroup,
            descriptor_limit: getrlimit(Resource::Nofile).current,
            variables: variables.collect(),
            slurm_tasks: std::env::var("SLURM_NTASKS").ok().and_then(|n| n.trim().parse().ok()),
            gpus: Gpus::find(),
            fabric: Fabric::find(),
            ..Self::default()
        }
    }

    pub fn allowance(&self) -> Allowance {
        Allowance { cores: self.cores.clone(), quota: self.core_quota, cgroup: self.cgroup }
    }

    /// Adds what the group knows about this rank, and returns every rank's facts.
    pub fn exchange(mut self, group: &ProcessGroup) -> Result<Vec<Self>> {
        self.address = group.address(group.rank());
        self.uses_fabric = group.fabric().is_some();
        self.has_tcp_neighbour = !self.uses_fabric
            && group::neighbours(group).into_iter().any(|rank| !group.shares_memory_with(rank));
        let token = group.options().token.as_ref();
        self.has_short_token = token.is_some_and(|token| token.len() < SHORTEST_TOKEN);
        self.cipher_speed = group.is_encrypted().then(cipher::speed).transpose()?;

        let mine = serde_json::to_vec(&self)?;
        let mut lengths = vec![0u32; group.size()];
        group.all_gather(&[u32::try_from(mine.len())?], &mut lengths)?;
        let lengths: Vec<usize> = lengths.into_iter().map(|length| length as usize).collect();
        let mut all = vec![0u8; lengths.iter().sum()];
        group.all_gather_uneven(&mine, &mut all, &lengths)?;
        Ok(serde_json::Deserializer::from_slice(&all).into_iter().collect::<Result<_, _>>()?)
    }
}

/// An unknown variable may be a misspelt token.
fn is_shown(name: &str) -> bool {
    !name.ends_with("_TOKEN") && rankwise_settings::names().any(|known| known == name)
}
