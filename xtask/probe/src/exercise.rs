//! Jobs in which nothing goes wrong.

use anyhow::{Context, Result, ensure};
use rankwise_collectives::ProcessGroup;
use serde_json::json;

use crate::lines::report;
use crate::{checked, kernel};

/// Empty, fewer elements than ranks, odd, and several pieces long.
const LENS: [usize; 4] = [0, 1, 1001, 700_001];

pub fn everything() -> Result<()> {
    let world = ProcessGroup::from_env()?;
    operations(&world)?;
    // In reverse order, and spanning hosts wherever the job does.
    let half = world.split(world.rank() as u64 % 2, -(world.rank() as i64))?;
    operations(&half).context("in a subgroup")?;
    let hosts = world.hosts();
    let host = hosts.iter().find(|host| host.contains(&world.rank())).context("on no host")?;
    for (rank, world_rank) in half.world_ranks().iter().enumerate() {
        let is_neighbour = host.contains(world_rank);
        let is_right = rank == half.rank() || half.shares_memory_with(rank) == is_neighbour;
        ensure!(is_right, "the subgroup has the wrong transport to rank {world_rank}");
    }
    let found =
        json!({"rank": world.rank(), "hosts": hosts, "shares_memory_with": sharing(&world)});
    half.close()?;
    world.close()?;

    let again = ProcessGroup::from_env().context("forming a second group")?;
    checked::all_reduce(&again, 1001)?;
    again.close()?;
    report(found)
}

fn operations(group: &ProcessGroup) -> Result<()> {
    for len in LENS {
        for (name, operation) in checked::ALL {
            operation(group, len).with_context(|| format!("{name} of {len} elements"))?;
        }
    }
    Ok(group.barrier()?)
}

fn sharing(group: &ProcessGroup) -> Vec<usize> {
    let others = (0..group.size()).filter(|&rank| rank != group.rank());
    others.filter(|&rank| group.shares_memory_with(rank)).collect()
}

pub fn traffic(len: usize) -> Result<()> {
    let world = ProcessGroup::from_env()?;
    let count = |name: &str, group: &ProcessGroup, operation: checked::Operation| {
        let before = kernel::interface_bytes()?;
        world.barrier()?;
        operation(group, len).with_context(|| name.to_owned())?;
        world.barrier()?;
        let mut found = json!({"rank": world.rank(), "op": name});
        for (interface, [received, sent]) in kernel::interface_bytes()? {
            let [old_received, old_sent] = before[&interface];
            found[interface] =
                json!({"received": received - old_received, "sent": sent - old_sent});
        }
        report(found)
    };
    for (name, operation) in checked::ALL {
        count(name, &world, operation)?;
    }
    let halves = ("halves", 2 * world.rank() / world.size());
    for (name, colour) in [halves, ("even_and_odd", world.rank() % 2)] {
        let group = world.split(colour as u64, 0)?;
        count(name, &group, checked::all_reduce)?;
        group.close()?;
    }
    Ok(world.close()?)
}

pub fn scale() -> Result<()> {
    let world = ProcessGroup::from_env()?;
    let formed = kernel::sockets()?;
    let sockets_after = |operation: &dyn Fn() -> Result<()>| {
        operation()?;
        let sockets = kernel::sockets();
        // Or a faster rank's next connection, or its leaving, would be counted.
        world.barrier()?;
        sockets
    };
    let reduce = |len| checked::all_reduce(&world, len);
    let reduced = sockets_after(&|| [3, 70_001].into_iter().try_for_each(reduce))?;
    // No algorithm has a use for this distance.
    let sent = sockets_after(&|| checked::send_round(&world, 3, 101))?;
    let sharing = sharing(&world).len();
    world.close()?;
    report(json!({"sharing": sharing, "formed": formed, "reduced": reduced, "sent": sent}))
}
