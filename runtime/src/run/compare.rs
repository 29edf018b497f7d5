//! Finds the values in which the ranks of a group differ, and says which ranks those are.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rankwise_collectives::{Cause, ProcessGroup, ReduceOp};
use rankwise_devices::Tensor;

use super::Session;
use super::sharding::for_each_chunk;
use crate::error::choices;
use crate::plan::order::Order;
use crate::{Divergence, Error, Node, NodeId, Result};

pub fn checksum(tensor: &Tensor) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    for_each_chunk(tensor, |bytes| hasher.update(bytes))?;
    Ok(hasher.finalize())
}

/// The nodes for which `digest` differs between ranks, with this rank's. A rank that gives
/// `None` has no say.
pub fn differing<'a>(
    group: &ProcessGroup,
    nodes: impl IntoIterator<Item = &'a Node>,
    digest: impl Fn(&Node) -> Result<Option<u32>>,
) -> Result<Vec<(&'a Node, Option<u32>)>> {
    const NO_SAY: [u32; 2] = [0, 0];
    let digests = nodes.into_iter().map(|node| Ok((node, digest(node)?)));
    let digests = digests.collect::<Result<Vec<_>>>()?;
    let mut extremes = Vec::from_iter(digests.iter().map(|it| it.1.map_or(NO_SAY, |it| [it, !it])));
    group.all_reduce(extremes.as_flattened_mut(), ReduceOp::Max)?;
    let differs = |extremes: [u32; 2]| extremes != NO_SAY && extremes[0] != !extremes[1];
    Ok(digests.into_iter().zip(extremes).filter(|it| differs(it.1)).map(|it| it.0).collect())
}

/// Fails on every rank if they differ in any of `nodes`.
pub fn require_equal<'a>(
    group: &ProcessGroup,
    nodes: impl IntoIterator<Item = &'a Node>,
    digest: impl Fn(&Node) -> Result<Option<u32>>,
    advice: &str,
) -> Result<()> {
    let differing = differing(group, nodes, digest)?;
    if differing.is_empty() {
        return Ok(());
    }
    let mut hasher = crc32fast::Hasher::new();
    differing.iter().flat_map(|it| it.1).for_each(|it| hasher.update(&it.to_le_bytes()));
    let mut digests = vec![0u32; group.size()];
    group.all_gather(&[hasher.finalize()][..], &mut digests[..])?;

    let mut camps = BTreeMap::<u32, Vec<usize>>::new();
    for (digest, &rank) in digests.into_iter().zip(group.world_ranks()) {
        camps.entry(digest).or_default().push(rank);
    }
    let mut camps = Vec::from_iter(camps.into_values());
    camps.sort_by_key(|ranks| (Reverse(ranks.len()), ranks[0]));
    let mut ranks = camps[1..].concat();
    ranks.sort_unstable();
    let account =
        format!("the values on {} are not those on {}; {advice}", list(&ranks), list(&camps[0]));
    let names = differing.iter().map(|it| it.0.name()).collect();
    Err(Error::Diverged(Box::new(Divergence { names, ranks, account, cause: None })))
}

impl Session<'_> {
    /// The checksum of a parameter that `counts`, unless this rank has only a shard of it.
    pub(super) fn checksum_if(&self, counts: bool, parameter: &Node) -> Result<Option<u32>> {
        let is_compared = counts && !self.sharding.is_cut(parameter.id);
        is_compared.then(|| checksum(&self.store.held[&parameter.id])).transpose()
    }

    /// Makes a comparison under the name `call`, in one of the groups of a run that is about to start.
    ///
    /// Ranks that have `replaced` nothing since the last one don't come, which shows as a mismatch.
    pub(super) fn compare_for_run(
        &self,
        call: &str,
        order: &Order,
        name: &str,
        compare: impl FnOnce(&ProcessGroup) -> Result<()>,
        replaced: impl FnOnce() -> Vec<NodeId>,
        advice: &str,
    ) -> Result<()> {
        let group = self.resources.given_group(name)?;
        let Err(error) = group.on_behalf_of(call, || compare(group)) else { return Ok(()) };
        // The ranks of the run's other groups would wait for this one.
        let others = order.groups.iter().filter(|&other| other != name);
        let others = others.filter_map(|other| self.resources.group(other).ok());
        others.filter(|it| it.error().is_none()).for_each(|it| it.abort(&error));

        let names = Vec::from_iter(replaced().into_iter().map(|id| self.graph.node(id).name()));
        let is_mismatch = error.failure().is_some_and(|it| it.cause() == Cause::Mismatch);
        Err(match error {
            Error::Collective(cause) if is_mismatch && !names.is_empty() => {
                let rank = group.world_ranks()[group.rank()];
                let account = format!(
                    "rank {rank} was given new values, which not every rank came to compare ({cause:#}); {advice}"
                );
                let (ranks, cause) = (vec![rank], Some(cause));
                Error::Diverged(Box::new(Divergence { names, ranks, account, cause }))
            }
            error => error,
        })
    }
}

fn list(ranks: &[usize]) -> String {
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", choices(ranks))
}
