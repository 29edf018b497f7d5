//! What the job itself carries from step to step, as a checkpoint holds it after the snapshot.

use std::time::Duration;

use crate::outer::Outer;
use crate::residual::Residual;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Carried<'a> {
    /// The sum of the residuals, and the outer optimiser's weights and momentum. Each may be empty.
    lists: [&'a [f32]; 3],
    /// The time that was spent on getting them.
    pub(crate) cost: Duration,
}

impl<'a> Carried<'a> {
    pub(crate) const NOTHING: Self = Self { lists: [&[]; 3], cost: Duration::ZERO };

    pub(crate) fn new(residual: &'a Residual, outer: Option<&'a Outer>) -> Self {
        let (sum, cost) = residual.saved();
        let (weights, momentum) =
            outer.map(|it| (&it.weights[..], &it.momentum[..])).unwrap_or_default();
        Self { lists: [sum, weights, momentum], cost }
    }

    /// Each list is followed by its length, so that the snapshot need not move.
    pub(crate) fn append_to(self, mut snapshot: Vec<u8>) -> Vec<u8> {
        snapshot.reserve_exact(self.lists.iter().map(|it| size_of_val(*it) + 8).sum());
        for list in self.lists {
            snapshot.extend(list.iter().flat_map(|it| it.to_le_bytes()));
            snapshot.extend((list.len() as u64).to_le_bytes());
        }
        snapshot
    }

    /// The snapshot and the three lists.
    pub(crate) fn split(mut body: &[u8]) -> Option<(&[u8], [Vec<f32>; 3])> {
        let mut lists = [const { Vec::new() }; 3];
        for list in lists.iter_mut().rev() {
            let (rest, len) = body.split_last_chunk()?;
            let bytes = usize::try_from(u64::from_le_bytes(*len)).ok()?.checked_mul(4)?;
            let (rest, floats) = rest.split_at(rest.len().checked_sub(bytes)?);
            *list = floats.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect();
            body = rest;
        }
        Some((body, lists))
    }
}
