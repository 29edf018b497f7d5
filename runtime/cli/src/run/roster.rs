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
    /// Where it answers newcomers, if it has `--replace`.
    pub contact_port: Option<u16>,
}

/// Where a node's ranks lie in the job.
#[derive(Debug, PartialEq)]
pub struct Placement {
    pub first_rank: usize,
    pub world_size: usize,
    /// Its place among the nodes that take part, and their number.
    pub node: usize,
    pub nodes: usize,
    pub restarts: usize,
    pub run_id: String,
}

#[derive(Debug, Default)]
pub struct Roster {
    members: BTreeMap<usize, Member>,
    done: BTreeSet<usize>,
    /// The nodes that an elastic job has started again without.
    absent: BTreeSet<usize>,
    restarts: usize,
}

impl Roster {
    /// Adds a member, or says why it doesn't fit.
    pub fn join(&mut self, new: &Member) -> Result<(), String> {
        let Member { node, nodes, ranks, host, pid, .. } = new;
        if node >= nodes || *nodes > MAX_COUNT || !(1..=MAX_COUNT).contains(ranks) {
            return Err(format!("{host} asks to be node {node} of {nodes} with {ranks} ranks"));
        }
        if let Some(old) = self.members.get(node) {
            let is_running = old.contact_port.is_some() && self.is_complete();
            return Err(format!(
                "two launchers have --node-rank {node}: pid {} on {} and pid {pid} on {host}{}",
                old.pid,
                old.host,
                if is_running { "; to add a node to a running job, use --join" } else { "" }
            ));
        }
        if let Some(old) = self.members.values().next()
            && old.contact_port.is_some() != new.contact_port.is_some()
        {
            return Err(format!(
                "only one of node {} on {} and node {node} on {host} has --replace",
                old.node, old.host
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

    pub fn contact_port(&self, node: usize) -> Option<u16> {
        self.members.get(&node)?.contact_port
    }

    /// The job starts again, on these nodes.
    pub fn restart(&mut self, nodes: &[usize]) {
        self.absent = self.members.keys().copied().filter(|node| !nodes.contains(node)).collect();
        (self.done, self.restarts) = (self.absent.clone(), self.restarts + 1);
    }

    fn present(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.values().filter(|member| !self.absent.contains(&member.node))
    }

    /// The host of one of the job's ranks.
    pub fn host_of(&self, rank: usize) -> Option<&str> {
        let mut end = 0;
        let member = self.present().find(|member| {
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
        let earlier = self.present().filter(|member| member.node < node);
        let attempt = if self.restarts > 0 { format!("-{}", self.restarts) } else { String::new() };
        Some(Placement {
            first_rank: earlier.clone().map(|member| member.ranks).sum(),
            world_size: self.present().map(|member| member.ranks).sum(),
            node: earlier.count(),
            nodes: self.present().count(),
            restarts: self.restarts,
            // By this prefix ranks tell that torchrun is not what started them.
            run_id: format!("rankwise-{}{attempt}", zero.id),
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
        Member {
            node,
            nodes,
            ranks,
            host: "h".into(),
            pid: 1,
            id: format!("id{node}"),
            contact_port: None,
        }
    }

    #[test]
    fn ranks_are_numbered_by_node_whatever_the_order_of_joining() {
        let mut roster = Roster::default();
        for (node, ranks) in [(2, 1), (0, 3), (1, 2)] {
            assert_eq!(roster.placement(2), None);
            roster.join(&member(node, 3, ranks)).unwrap();
        }
        let expected = Placement {
            first_rank: 5,
            world_size: 6,
            node: 2,
            nodes: 3,
            restarts: 0,
            run_id: "rankwise-id0".into(),
        };
        assert_eq!(roster.placement(2), Some(expected));

        roster.restart(&[0, 2]);
        let expected = Placement {
            first_rank: 3,
            world_size: 4,
            node: 1,
            nodes: 2,
            restarts: 1,
            run_id: "rankwise-id0-1".into(),
        };
        assert_eq!(roster.placement(2), Some(expected));
    }

    #[test]
    fn impossible_members_are_refused() {
        for bad in [member(2, 2, 1), member(0, 1, 0), member(0, 1, usize::MAX)] {
            assert!(Roster::default().join(&bad).is_err(), "{bad:?}");
        }
    }
}
