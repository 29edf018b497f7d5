//! Carries a list of tensors over a carrier of single ones.
//!
//! Short tensors are packed into bounded scratch memory and go together. Long ones go as they are.

use std::ops::Range;

use rankwise_devices::View;

use super::interface::{Carrier, Context, Pass};
use crate::Error;
use crate::collective::{Collective, Parts};
use crate::operation::Plan;

const BATCH_BYTES: usize = 1 << 20;
/// Past this, a tensor's copies would cost more than a pass of its own.
const MAX_PACKED_BYTES: usize = 128 << 10;
const WHOLE: Range<usize> = 0..usize::MAX;

/// A checked list of host buffers.
pub(crate) struct List<'a, 'b> {
    pub(crate) plan: &'a Plan,
    pub(crate) inputs: &'a [View<'a>],
    pub(crate) outputs: &'a mut [&'b mut [u8]],
}

pub(crate) struct Packing<'a, C> {
    pub(crate) inner: &'a mut C,
    pub(crate) scratch: &'a mut Vec<u8>,
}

impl<C: for<'a> Carrier<Pass<'a>>> Carrier<List<'_, '_>> for Packing<'_, C> {
    fn run(&mut self, context: &Context<'_>, list: List<'_, '_>) -> Result<(), Error> {
        let (List { plan, inputs, outputs }, Context { rank, size, .. }) = (list, *context);
        let (shape, reducer) = (plan.kind.shape(), plan.reducer.as_ref());
        // An input that is not divided is packed straight into its place in the output.
        let input_parts = if shape.scatters { size } else { 0 };
        let all_parts = input_parts + if shape.gathers { size } else { 1 };
        for (batch, part) in batches(plan.list.as_deref().unwrap_or_default(), all_parts) {
            let collective = Collective::new(plan.kind, plan.root, Parts::Even(part));
            if batch.len() == 1 {
                let input = inputs.get(batch.start).map_or(&[][..], View::bytes);
                let output = &mut *outputs[batch.start];
                self.inner.run(context, Pass { collective, reducer, input, output })?;
                continue;
            }
            self.scratch.resize(self.scratch.len().max(part * all_parts), 0);
            let (input, output) = self.scratch[..part * all_parts].split_at_mut(part * input_parts);
            let given = if shape.scatters {
                &mut *input
            } else {
                &mut output[collective.target(rank, rank)]
            };
            for (slice, packed) in plan.sources().only(batch.clone()).packed(WHOLE) {
                let tensor = inputs.get(slice.tensor).map_or(&*outputs[slice.tensor], View::bytes);
                given[packed].copy_from_slice(&tensor[slice.bytes]);
            }
            self.inner.run(context, Pass { collective, reducer, input, output })?;
            for (slice, packed) in plan.targets().only(batch).packed(WHOLE) {
                outputs[slice.tensor][slice.bytes].copy_from_slice(&output[packed]);
            }
        }
        Ok(())
    }
}

/// The runs of tensors that go together, and the bytes in a part of each run.
fn batches(lengths: &[usize], parts: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let (mut end, mut bytes) = (start + 1, *lengths.get(start)?);
        let is_short = |len: usize| len * parts <= MAX_PACKED_BYTES;
        while let Some(&len) = lengths.get(end)
            && is_short(len)
            && is_short(lengths[start])
            && (bytes + len) * parts <= BATCH_BYTES
        {
            (end, bytes) = (end + 1, bytes + len);
        }
        Some((std::mem::replace(&mut start, end)..end, bytes))
    })
}
