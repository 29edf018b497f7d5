//! Finds the parameters in which the ranks of a group differ, and says which ranks those are.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rankwise_collectives::{ProcessGroup, ReduceOp};
use rankwise_devices::Tensor;

use super::Session;
use super::sharding::for_each_chunk;
use crate::error::choices;
use crate::{Divergence, Error, Node, Result};

pub fn checksum(tensor: &Tensor) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    for_each_chunk(tensor, |bytes| hasher.update(bytes))?;
    Ok(hasher.finalize())
}

/// The parameters for which `digest` differs between ranks, with this rank's. A rank that gives
/// `None` has no say.
pub fn differing<'a>(
    group: &ProcessGroup,
    parameters: impl IntoIterator<Item = &'a Node>,
    digest: impl Fn(&Node) -> Result<Option<u32>>,
) -> Result<Vec<(&'a Node, Option<u32>)>> {
    const NO_SAY: [u32; 2] = [0, 0];
    let digests = parameters.into_iter().map(|node| Ok((node, digest(node)?)));
    let digests = digests.collect::<Result<Vec<_>>>()?;
    let mut extremes = Vec::from_iter(digests.iter().map(|it| it.1.map_or(NO_SAY, |it| [it, !it])));
    group.all_reduce(extremes.as_flattened_mut(), ReduceOp::Max)?;
    let differs = |extremes: [u32; 2]| extremes != NO_SAY && extremes[0] != !extremes[1];
    Ok(digests.into_iter().zip(extremes).filter(|it| differs(it.1)).map(|it| it.0).collect())
}

impl Session<'_> {
    /// Fails on every rank unless they have the same values of those `parameters` that `counts`.
    pub(super) fn require_equal<'a>(
        &self,
        group: &ProcessGroup,
        parameters: impl IntoIterator<Item = &'a Node>,
        counts: impl Fn(&Node) -> bool,
        advice: &str,
    ) -> Result<()> {
        let differing = differing(group, parameters, |node| {
            let is_compared = counts(node) && !self.sharding.is_cut(node.id);
            is_compared.then(|| checksum(&self.store.held[&node.id])).transpose()
        })?;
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
        let account = format!(
            "the values on {} are not those on {}; {advice}",
            list(&ranks),
            list(&camps[0])
        );
        let parameters = differing.iter().map(|it| it.0.name()).collect();
        Err(Error::Diverged(Box::new(Divergence { parameters, ranks, account, cause: None })))
    }
}

fn list(ranks: &[usize]) -> String {
    let numbers = Vec::from_iter(ranks.iter().map(usize::to_string));
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", choices(numbers.iter().map(String::as_str)))
}
