//! What each rank carries of its host's traffic, and the bits that come of it.

use anyhow::{Context, Result, ensure};
use rankwise_collectives::{ProcessGroup, ReduceOp};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::lines::report;
use crate::{checked, kernel};

const OPERATIONS: [&str; 6] =
    ["all_reduce", "all_reduce_bf16", "broadcast", "reduce", "all_gather", "reduce_scatter"];

/// The job has two hosts.
pub fn share(len: usize) -> Result<()> {
    let world = ProcessGroup::from_env()?;
    for (name, operation) in checked::ALL.into_iter().filter(|it| OPERATIONS.contains(&it.0)) {
        let before = kernel::tcp_bytes()?;
        world.barrier()?;
        operation(&world, len).context(name)?;
        world.barrier()?;
        let bytes = kernel::tcp_bytes()?.saturating_sub(before);
        report(json!({"rank": world.rank(), "op": name, "bytes": bytes}))?;
        // Or the next operation's first bytes would be counted.
        world.barrier()?;
    }
    // With one leader, and with all.
    [1000, len / 4].into_iter().try_for_each(|len| check_bits(&world, len))?;
    Ok(world.close()?)
}

/// Of many magnitudes, so that the order of additions shows.
fn value(rank: usize, index: usize) -> f32 {
    let hash = xxh3_64(&(index << 16 | rank).to_le_bytes());
    hash as i32 as f32 / (1 << (hash >> 61)) as f32
}

/// ((0 + 1) + (2 + 3)) + ...
fn sum(ranks: &[usize], index: usize) -> f32 {
    if let [rank] = ranks {
        return value(*rank, index);
    }
    let (first, second) = ranks.split_at(ranks.len().next_power_of_two() / 2);
    sum(first, index) + sum(second, index)
}

/// Two hosts' sums can be added in only one way, so every algorithm must give these very bits.
fn check_bits(world: &ProcessGroup, len: usize) -> Result<()> {
    let (rank, part, hosts) = (world.rank(), len / world.size(), world.hosts());
    let [first, second] = &hosts[..] else { anyhow::bail!("{} hosts", hosts.len()) };
    let indices = 0..part * world.size();
    let expected = Vec::from_iter(indices.clone().map(|at| sum(first, at) + sum(second, at)));
    let input = Vec::from_iter(indices.map(|at| value(rank, at)));

    let (mut all, mut rooted, mut own) = (input.clone(), input.clone(), vec![0.0; part]);
    world.all_reduce(&mut all, ReduceOp::Sum)?;
    world.reduce(&mut rooted, ReduceOp::Sum, 0)?;
    world.reduce_scatter(&input, &mut own, ReduceOp::Sum)?;
    ensure!(all == expected, "an all-reduce of {len} elements has other bits");
    ensure!(rank != 0 || rooted == expected, "a reduce of {len} elements has other bits");
    ensure!(own == expected[rank * part..][..part], "a reduce-scatter of {len} has other bits");
    Ok(())
}
