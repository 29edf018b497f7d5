//! The nodes of a job, and where their ranks lie.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The most ranks that one node may start, and the most nodes in a job.
pub const MAX_COUNT: usize = 1 << 16;

/// One launcher, and what it was asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub node: usize,
    pub nodes: usize,
    pub ranks: usize,
    pub host: String,
    pub pid: i32,
    /// Random, because two containers can have the same host name and pid.
    pub id: String,
}

/// Where a node's ranks lie in the job.
#[derive(Debug, PartialEq)]
pub struct Placement {
    pub first_rank: usize,
    pub world_size: usize,
    pub run_id: String,
}

#[derive(Debug, Default)]
pub struct Roster {
    members: BTreeMap<usize, Member>,
    done: BTreeSet<usize>,
}

impl Roster {
    /// Adds a member, or says why it doesn't fit.
    pub fn join(&mut self, new: &Member) -> Result<(), String> {
        let Member { node, nodes, ranks, host, pid, .. } = new;
        if node >= nodes || *nodes > MAX_COUNT || !(1..=MAX_COUNT).contains(ranks) {
            return Err(format!("{host} asks to be node {node} of {nodes} with {ranks} ranks"));
        }
        if let Some(old) = self.members.get(node) {
            return Err(format!(
                "two launchers have --node-rank {node}: pid {} on {} and pid {pid} on {host}",
                old.pid, old.host
            ));
        }
        if let Some(old) = self.members.values().next().filter(|old| old.nodes != *nodes) {
            return Err(format!(
                "node {} on {} has --nnodes {} but node {node} on {host} has --nnodes {nodes}",
                old.node, old.host, old.nodes
            ));
        }
        self.members.insert(*node, new.clone());
        Ok(())
    }

    pub fn contains(&self, member: &Member) -> bool {
        self.members.get(&member.node) == Some(member)
    }

    /// The nodes that have joined.
    pub fn nodes(&self) -> Vec<usize> {
        self.members.keys().copied().collect()
    }

    /// "node 1 (its host)".
    pub fn name(&self, node: usize) -> String {
        match self.members.get(&node) {
            Some(member) => format!("node {node} ({})", member.host),
            None => format!("node {node}"),
        }
    }

    /// The host of one of the job's ranks.
    pub fn host_of(&self, rank: usize) -> Option<&str> {
        let mut end = 0;
        let member = self.members.values().find(|member| {
            end += member.ranks;
            rank < end
        });
        Some(&member?.host)
    }

    pub fn is_complete(&self) -> bool {
        self.members.values().next().is_some_and(|first| first.nodes == self.members.len())
    }

    /// `None` until every node has joined.
    pub fn placement(&self, node: usize) -> Option<Placement> {
        let zero = self.members.get(&0).filter(|_| self.is_complete())?;
        Some(Placement {
            first_rank: self.members.range(..node).map(|(_, member)| member.ranks).sum(),
            world_size: self.members.values().map(|member| member.ranks).sum(),
            // By this prefix ranks tell that torchrun is not what started them.
            run_id: format!("rankwise-{}", zero.id),
        })
    }

    /// Says whether that is news.
    pub fn mark_done(&mut self, node: usize) -> bool {
        self.done.insert(node)
    }

    pub fn all_done(&self) -> bool {
        self.members.keys().all(|node| self.done.contains(node))
    }
}

/// Parses a number of ranks or nodes.
pub fn count(text: &str) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| (1..=MAX_COUNT).contains(number));
    number.ok_or_else(|| format!("expected a whole number from 1 to {MAX_COUNT}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(node: usize, nodes: usize, ranks: usize) -> Member {
        Member { node, nodes, ranks, host: "h".into(), pid: 1, id: format!("id{node}") }
    }

    #[test]
    fn ranks_are_numbered_by_node_whatever_the_order_of_joining() {
        let mut roster = Roster::default();
        for (node, ranks) in [(2, 1), (0, 3), (1, 2)] {
            assert_eq!(roster.placement(2), None);
            roster.join(&member(node, 3, ranks)).unwrap();
        }
        let expected = Placement { first_rank: 5, world_size: 6, run_id: "rankwise-id0".into() };
        assert_eq!(roster.placement(2), Some(expected));
    }

    #[test]
    fn impossible_members_are_refused() {
        for bad in [member(2, 2, 1), member(0, 1, 0), member(0, 1, usize::MAX)] {
            assert!(Roster::default().join(&bad).is_err(), "{bad:?}");
        }
    }
}
