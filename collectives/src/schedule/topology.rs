//! Which ranks share a host, and which of them leads each segment.
//!
//! One process can't fill a fast link, so a host's first 8 ranks lead segments in turn. Cutting
//! every message among the ranks would shrink it with their number, and a ring for each rank would
//! change the order of sums. Whole segments avoid both. The limit of 8 bounds the connections and
//! the scratch memory.

use std::collections::HashMap;
use std::ops::Range;

use super::tuning::{Depth, MAX_LEADERS};

/// The placement of a group's ranks on hosts.
///
/// Hosts are numbered by their lowest rank. A rank's *position* is its place when ranks are listed host
/// by host.
#[derive(Clone, Debug)]
pub(crate) struct Topology {
    host_of_rank: Vec<usize>,
    rank_at_position: Vec<usize>,
    position_of_rank: Vec<usize>,
    /// One for each host, and the number of ranks.
    first_positions: Vec<usize>,
    narrowest_host: usize,
    widest_host: usize,
    interleaved: bool,
    /// What the longest link between its hosts needs.
    pub(crate) depth: Depth,
}

impl Topology {
    /// Ranks with equal labels share a host. There is at least one rank.
    pub(crate) fn new(host_of_rank: &[usize]) -> Self {
        let mut numbers = HashMap::new();
        let number = |label: &usize| {
            let next = numbers.len();
            *numbers.entry(*label).or_insert(next)
        };
        let host_of_rank: Vec<usize> = host_of_rank.iter().map(number).collect();

        let mut rank_at_position: Vec<usize> = (0..host_of_rank.len()).collect();
        rank_at_position.sort_by_key(|&rank| host_of_rank[rank]);
        let mut position_of_rank = vec![0; host_of_rank.len()];
        let mut first_positions = vec![0; numbers.len() + 1];
        for (position, &rank) in rank_at_position.iter().enumerate() {
            position_of_rank[rank] = position;
            first_positions[host_of_rank[rank] + 1] = position + 1;
        }
        let widths = first_positions.windows(2).map(|pair| pair[1] - pair[0]);
        let narrowest_host = widths.clone().min().unwrap_or(0);
        let widest_host = widths.max().unwrap_or(0);
        let interleaved = !host_of_rank.is_sorted();
        Self {
            host_of_rank,
            rank_at_position,
            position_of_rank,
            first_positions,
            narrowest_host,
            widest_host,
            interleaved,
            depth: Depth::LEAST,
        }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.host_of_rank.len()
    }

    #[inline]
    pub(crate) fn host_count(&self) -> usize {
        self.first_positions.len() - 1
    }

    /// The most ranks that a host has.
    pub(crate) fn widest_host(&self) -> usize {
        self.widest_host
    }

    /// A number below [`host_count`](Self::host_count).
    #[inline]
    pub(crate) fn host_of(&self, rank: usize) -> usize {
        self.host_of_rank[rank]
    }
}

/// A topology as one operation sees it: each node is a host, or else each is a rank.
#[derive(Clone, Copy)]
pub(super) struct Nodes<'a> {
    hosts: Option<&'a Topology>,
    pub(super) root: Option<usize>,
    pub(super) ranks: usize,
    pub(super) count: usize,
    /// The most ranks of a node that lead segments.
    pub(super) leaders: usize,
}

impl<'a> Nodes<'a> {
    pub(super) fn new(topology: &'a Topology, may_group: bool, root: Option<usize>) -> Self {
        let grouped = may_group && topology.host_count() > 1 && topology.widest_host > 1;
        let count = if grouped { topology.host_count() } else { topology.size() };
        let leaders = if grouped { topology.widest_host.min(MAX_LEADERS) } else { 1 };
        Self { hosts: grouped.then_some(topology), root, ranks: topology.size(), count, leaders }
    }

    pub(super) fn node_of(&self, rank: usize) -> usize {
        self.hosts.map_or(rank, |hosts| hosts.host_of(rank))
    }

    /// The most ranks that a node has.
    pub(super) fn widest(&self) -> usize {
        self.hosts.map_or(1, |hosts| hosts.widest_host)
    }

    /// The most segments in a batch. No rank leads two of them, so it needs only one bank.
    pub(super) fn longest_batch(&self) -> usize {
        self.hosts.map_or(1, |hosts| hosts.narrowest_host.min(self.leaders))
    }

    /// Which of `shares` equal runs of its node's ranks `rank` lies in.
    pub(super) fn share_of(&self, rank: usize, shares: usize) -> usize {
        let team = self.team_of(rank);
        team.me * shares / team.size()
    }

    /// Whether listing ranks node by node changes their order.
    pub(super) fn interleaved(&self) -> bool {
        self.hosts.is_some_and(|hosts| hosts.interleaved)
    }

    /// The ranks of consecutive nodes, node by node.
    pub(super) fn members(&self, nodes: Range<usize>) -> impl Iterator<Item = usize> + use<'a> {
        let this = *self;
        self.positions(nodes).map(move |position| this.rank_at(position))
    }

    /// The rank that leads `segment` on `node`.
    pub(super) fn leader(&self, node: usize, segment: usize) -> usize {
        let Some(hosts) = self.hosts else { return node };
        let team = self.team_of(hosts.rank_at_position[hosts.first_positions[node]]);
        team.rank(team.leader(segment))
    }

    /// The ranks on the node of `rank`.
    pub(super) fn team_of(&self, rank: usize) -> Team<'a> {
        let Some(hosts) = self.hosts else {
            return Team { ranks: &[], first: 0, leaders: 1, me: 0 };
        };
        let node = self.node_of(rank);
        let positions = self.positions(node..node + 1);
        let place = |rank: usize| hosts.position_of_rank[rank] - positions.start;
        let first = self.root.filter(|&root| self.node_of(root) == node).map_or(0, place);
        let me = (place(rank) + positions.len() - first) % positions.len();
        let leaders = self.leaders.min(positions.len());
        Team { ranks: &hosts.rank_at_position[positions], first, leaders, me }
    }

    fn positions(&self, nodes: Range<usize>) -> Range<usize> {
        match self.hosts {
            Some(hosts) => hosts.first_positions[nodes.start]..hosts.first_positions[nodes.end],
            None => nodes,
        }
    }

    fn rank_at(&self, position: usize) -> usize {
        self.hosts.map_or(position, |hosts| hosts.rank_at_position[position])
    }
}

/// The ranks of one node. These *members* are numbered from the root, if it is one of them, so that
/// a single segment takes no detour to reach it.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    /// Empty if nodes are single ranks.
    ranks: &'a [usize],
    first: usize,
    leaders: usize,
    pub(super) me: usize,
}

impl Team<'_> {
    pub(super) fn size(&self) -> usize {
        self.ranks.len().max(1)
    }

    /// The member that leads `segment`.
    pub(super) fn leader(&self, segment: usize) -> usize {
        if self.leaders == 1 { 0 } else { segment % self.leaders }
    }

    /// The segment of a batch that this member leads.
    pub(super) fn led_in(&self, mut batch: Range<usize>) -> Option<usize> {
        batch.find(|&segment| self.leader(segment) == self.me)
    }

    /// The rank of a member, where nodes are hosts.
    pub(super) fn rank(&self, member: usize) -> usize {
        self.ranks[(self.first + member) % self.ranks.len()]
    }
}
