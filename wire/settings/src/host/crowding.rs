//! Whether a host's ranks have to take turns on its cores.

use std::collections::{BTreeMap, BTreeSet};

use super::cores::{allowed_cores, core_quota, quota_cgroup};

/// What one rank may use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allowance {
    /// Its [`allowed_cores`].
    pub cores: Vec<usize>,
    /// Its [`core_quota`].
    pub quota: Option<usize>,
    /// Equal for the ranks of a host that draw on one quota.
    pub cgroup: u64,
}

impl Allowance {
    /// That of the calling thread.
    pub fn own() -> Self {
        Self { cores: allowed_cores(), quota: core_quota(), cgroup: quota_cgroup() }
    }

    /// How many threads this one of a `host`'s ranks can keep busy without holding up another, and at least one.
    pub fn share(&self, host: &[Self]) -> usize {
        let own = BTreeSet::from_iter(&self.cores);
        let on_cores = host.iter().filter(|it| it.cores.iter().any(|core| own.contains(core)));
        let in_cgroup = host.iter().filter(|it| (it.cgroup, it.quota) == (self.cgroup, self.quota));
        let of_quota = self.quota.map_or(usize::MAX, |quota| quota / in_cgroup.count().max(1));
        (own.len() / on_cores.count().max(1)).min(of_quota).max(1)
    }
}

/// Some ranks that have fewer cores than they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crowding {
    /// How many they are.
    pub ranks: usize,
    /// What they have between them.
    pub cores: usize,
}

/// The largest crowd among the ranks of one host, if there is any.
///
/// Launchers pin ranks to cores of their own, or several to a socket. So what counts is all ranks on
/// all their cores, the ranks inside each one's cores, and the ranks under each quota.
pub fn crowding(host: &[Allowance]) -> Option<Crowding> {
    let mut masks = BTreeMap::<BTreeSet<usize>, usize>::new();
    let mut quotas = BTreeMap::<(u64, usize), usize>::new();
    for Allowance { cores, quota, cgroup } in host {
        // A sandbox may hide the mask.
        if !cores.is_empty() {
            *masks.entry(cores.iter().copied().collect()).or_default() += 1;
        }
        if let Some(quota) = *quota {
            *quotas.entry((*cgroup, quota)).or_default() += 1;
        }
    }
    let all = masks.keys().flatten().copied().collect();
    let on_cores = masks.keys().chain([&all]).map(|outer| {
        let inside = masks.iter().filter(|(mask, _)| mask.is_subset(outer));
        Crowding { ranks: inside.map(|(_, ranks)| ranks).sum(), cores: outer.len() }
    });
    let under_quotas = quotas.into_iter().map(|((_, cores), ranks)| Crowding { ranks, cores });
    let crowds = on_cores.chain(under_quotas).filter(|it| it.ranks > it.cores);
    crowds.max_by_key(|it| (it.ranks, it.ranks - it.cores))
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn crowd(ranks: impl IntoIterator<Item = Allowance>) -> Option<(usize, usize)> {
        crowding(&Vec::from_iter(ranks)).map(|it| (it.ranks, it.cores))
    }

    fn on(cores: Range<usize>) -> Allowance {
        Allowance { cores: cores.collect(), ..Allowance::default() }
    }

    #[test]
    fn pinned_ranks_are_crowded_only_where_they_overlap() {
        assert_eq!(crowd([0..2, 0..2].map(on)), None);
        assert_eq!(crowd([0..2, 0..2, 0..2].map(on)), Some((3, 2)));
        assert_eq!(crowd([0..1, 1..2, 2..3].map(on)), None, "a core each");
        assert_eq!(crowd([0..2, 0..2, 2..4, 2..4].map(on)), None, "two to a socket");
        assert_eq!(crowd([0..1, 1..2, 0..1].map(on)), Some((3, 2)), "round-robin");
        assert_eq!(crowd([0..2, 0..2, 0..2, 2..4].map(on)), Some((3, 2)), "one socket is full");
        assert_eq!(crowd([0..0, 0..0].map(on)), None, "unknown");
    }

    #[test]
    fn a_rank_divides_its_cores_with_those_that_may_use_them() {
        let first = |host: &[Allowance]| host[0].share(host);
        assert_eq!(first(&[0..16, 0..16, 0..16].map(on)), 5);
        assert_eq!(first(&[0..4, 4..8, 8..12, 12..16].map(on)), 4, "pinned");
        assert_eq!(first(&[0..4, 0..4, 0..4, 0..4, 0..4].map(on)), 1, "all under one taskset");
        assert_eq!(first(&[0..8, 8..16].map(|it| Allowance { quota: Some(6), ..on(it) })), 3);
        assert_eq!(first(&[0..0, 0..0].map(on)), 1, "unknown");
    }

    #[test]
    fn a_quota_counts_for_the_ranks_that_draw_on_it() {
        let under = |quota, cgroup: fn(usize) -> u64| {
            let quota = Some(quota);
            crowd((0..8).map(|i| Allowance { quota, cgroup: cgroup(i), ..on(2 * i..2 * i + 2) }))
        };
        assert_eq!(under(4, |_| 7), Some((8, 4)), "more than a rank's cores, but not enough");
        assert_eq!(under(8, |_| 7), None);
        assert_eq!(under(1, |rank| rank as u64), None, "a container each");
    }
}
