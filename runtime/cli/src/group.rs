//! What the subcommands ask of the group that they run in.

use rankwise_collectives::{Error, ProcessGroup, ReduceOp};

/// How the ranks reach each other. Every rank must call this.
pub fn transport(group: &ProcessGroup) -> Result<String, Error> {
    // TCP within a host, shared memory, TCP between hosts.
    let mut used = [false, false, group.hosts().len() > 1];
    for neighbour in neighbours(group) {
        used[usize::from(group.shares_memory_with(neighbour))] = true;
    }
    group.all_reduce(&mut used, ReduceOp::Or)?;
    let ways = match used {
        [false, false, false] => "none",
        [false, true, false] => "shared memory",
        [_, false, _] => "TCP",
        [false, true, true] => "shared memory within hosts, TCP between them",
        [true, true, _] => "shared memory for some ranks of a host, otherwise TCP",
    };
    let fabric = group.fabric().map(|provider| format!("libfabric ({provider})"));
    Ok(ways.replace("TCP", fabric.as_deref().unwrap_or("TCP")))
}

/// The other ranks on this rank's host.
pub fn neighbours(group: &ProcessGroup) -> Vec<usize> {
    let mut host = group.hosts().into_iter().find(|host| host.contains(&group.rank()));
    host.iter_mut().for_each(|ranks| ranks.retain(|&rank| rank != group.rank()));
    host.unwrap_or_default()
}

/// How many ranks of this rank's host come before it.
pub fn local_rank(group: &ProcessGroup) -> usize {
    neighbours(group).into_iter().filter(|&rank| rank < group.rank()).count()
}

pub fn host_name(group: &ProcessGroup, rank: usize) -> &str {
    group.host_name(rank).unwrap_or("an unnamed host")
}
