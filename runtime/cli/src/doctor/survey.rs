//! What the ranks find out together.

use anyhow::{Result, ensure};
use rankwise_collectives::{ProcessGroup, ReduceOp};
use rankwise_transport::launch::{Launch, Launcher, StoreLocation};

use super::facts::Facts;
use super::links;
use crate::group;

#[derive(Debug)]
pub struct Survey {
    /// By rank.
    pub facts: Vec<Facts>,
    /// The ranks of each host.
    pub hosts: Vec<Vec<usize>>,
    pub transport: String,
    pub links: Vec<links::Link>,
    /// Whether the launcher passes on a secret, or else the ranks have warned that it does not.
    pub has_launchers_secret: bool,
}

pub fn survey(group: &ProcessGroup, mine: &Facts, launch: Option<&Launch>) -> Result<Survey> {
    let mut sum = [group.rank() as u64 + 1];
    group.all_reduce(&mut sum, ReduceOp::Sum)?;
    let expected = (1..=group.size() as u64).sum::<u64>();
    ensure!(sum[0] == expected, "an all-reduce gave {} in place of {expected}", sum[0]);
    // First, since a link shows only in use whether it can share memory.
    let links = links::measure(group)?;
    Ok(Survey {
        facts: mine.clone().exchange(group)?,
        hosts: group.hosts(),
        transport: group::transport(group)?,
        links,
        has_launchers_secret: launch.is_some_and(|launch| {
            matches!(launch.store, StoreLocation::Announced(_))
                || matches!(launch.launcher, Launcher::OpenMpi | Launcher::Pmix)
        }),
    })
}

impl Survey {
    /// The least of these ranks' cipher speeds, if the job is encrypted.
    pub fn cipher_speed(&self, ranks: impl IntoIterator<Item = usize>) -> Option<f64> {
        ranks.into_iter().filter_map(|rank| self.facts[rank].cipher_speed).reduce(f64::min)
    }

    pub fn name_of(&self, link: &links::Link) -> String {
        let [first, second] = link.ranks;
        let [here, there] = link.ranks.map(|rank| &self.facts[rank].host);
        if link.crosses_hosts {
            format!("{here} (rank {first}) to {there} (rank {second})")
        } else {
            format!("within {here} (ranks {first} and {second})")
        }
    }
}
