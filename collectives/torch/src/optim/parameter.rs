//! One pass over a range of a parameter: average, compare, update, and give to all ranks.
#![allow(unsafe_code)]

use std::ops::Range;

use pyo3::prelude::*;
use rankwise_collectives::{DType, bf16, f16};
use rankwise_devices::simd::widest;

use super::element::{Element, STRIPE, at, at_mut, float_named};
use super::mean::fold;
use super::rule::{Float, Rule, Settings};
use crate::arrays::refusal;

/// Its addresses are of `len` aligned elements in one order, which their owners keep and leave
/// alone during the step. Nothing overlaps any weights or state.
#[derive(Debug, FromPyObject)]
#[pyo3(from_item_all)]
pub(super) struct Description {
    dtype: String,
    len: usize,
    weights: usize,
    /// The other ranks' weights.
    replicas: Vec<usize>,
    /// The gradient is their sum over `ranks`.
    sources: Vec<usize>,
    ranks: usize,
    /// Whether narrow weights have a gradient of `f32`.
    has_wide_gradient: bool,
    /// The rule's, and for narrow weights their masters last. Those have it all in `f32`.
    state: Vec<usize>,
    settings: Settings,
    steps: f64,
    scale: f64,
}

#[derive(Debug)]
pub(super) struct Parameter {
    dtype: DType,
    rule: Rule,
    it: Description,
}

impl Parameter {
    pub(super) fn new(it: Description) -> PyResult<Self> {
        let (dtype, rule) = (float_named(&it.dtype)?, Rule::new(it.settings, it.steps, it.scale));
        if it.state.len() != rule.states() + usize::from(dtype.size() < size_of::<f32>()) {
            return Err(refusal("a parameter's state doesn't fit its settings"));
        }
        Ok(Self { dtype, rule, it })
    }

    pub(super) fn len(&self) -> usize {
        self.it.len
    }

    /// Returns the first replica that did not have the same weights before.
    ///
    /// # Safety
    /// The range lies within [`len`](Self::len), and no other thread or rank updates it.
    pub(super) unsafe fn update(&self, range: Range<usize>) -> Option<usize> {
        let update = match (self.dtype, self.it.has_wide_gradient) {
            (DType::F16, false) => Self::update_as::<f16, f16>,
            (DType::F16, true) => Self::update_as::<f16, f32>,
            (DType::BF16, false) => Self::update_as::<bf16, bf16>,
            (DType::BF16, true) => Self::update_as::<bf16, f32>,
            (DType::F64, _) => Self::update_as::<f64, f64>,
            _ => Self::update_as::<f32, f32>,
        };
        // SAFETY: the caller's promise, and these are the description's dtypes.
        unsafe { update(self, range) }
    }

    /// # Safety
    /// As for [`update`](Self::update). The weights are of `W`, and the sources of `G`.
    unsafe fn update_as<W: Element, G: Element<Wide = W::Wide>>(
        &self,
        range: Range<usize>,
    ) -> Option<usize> {
        // With these on the stack, the compiler knows that no store changes them.
        let (rule, mut state) = (self.rule, [0; 4]);
        state[..self.it.state.len()].copy_from_slice(&self.it.state);
        widest(
            #[inline(always)]
            move || {
                let (mut start, mut odd) = (range.start, None);
                // SAFETY: the caller's promise.
                unsafe {
                    // A constant length unrolls every loop.
                    while start + STRIPE <= range.end {
                        odd = odd.or(self.update_stripe::<W, G>(&rule, state, start, STRIPE));
                        start += STRIPE;
                    }
                    odd.or(self.update_stripe::<W, G>(&rule, state, start, range.end - start))
                }
            },
        )
    }

    /// # Safety
    /// As for [`update_as`](Self::update_as), and `len` is at most a stripe.
    #[inline(always)]
    unsafe fn update_stripe<W: Element, G: Element<Wide = W::Wide>>(
        &self,
        rule: &Rule,
        state: [usize; 4],
        start: usize,
        len: usize,
    ) -> Option<usize> {
        let Description { weights, ref replicas, ref sources, ranks, .. } = self.it;
        let (mut mean, mut wide) = ([W::Wide::ZERO; STRIPE], [W::Wide::ZERO; STRIPE]);
        let (mean, wide, mut odd) = (&mut mean[..len], &mut wide[..len], None);
        // SAFETY: the caller's promise and the description's. A state that the rule lacks is empty.
        unsafe {
            let weights = at_mut::<W>(weights, start, len);
            fold::<G>(sources, ranks, start, mean);
            for (number, &replica) in replicas.iter().enumerate() {
                let pairs = at::<W>(replica, start, len).iter().zip(&*weights);
                if pairs.fold(0, |count, (&theirs, &ours)| count + u32::from(!theirs.is(ours))) > 0
                {
                    odd = odd.or(Some(number));
                }
            }
            W::widen(weights, wide);
            if W::IS_NARROW {
                refine(wide, weights, at(state[rule.states()], start, len));
            }
            let part = |it: usize| {
                if it < rule.states() { at_mut(state[it], start, len) } else { &mut [] }
            };
            rule.apply(wide, mean, part(0), part(1), part(2));
            if W::IS_NARROW {
                at_mut(state[rule.states()], start, len).copy_from_slice(wide);
            }
            W::narrow(wide, weights);
            for &replica in replicas {
                at_mut(replica, start, len).copy_from_slice(weights);
            }
        }
        odd
    }
}

/// Gives `wide` the `masters` that round to their `weights`. Any other is new, or the program has
/// set its weight.
#[inline(always)]
fn refine<W: Element>(wide: &mut [W::Wide], weights: &[W], masters: &[W::Wide]) {
    let rounded = &mut [W::default(); STRIPE][..wide.len()];
    W::narrow(masters, rounded);
    for ((wide, &master), (rounded, &weight)) in
        wide.iter_mut().zip(masters).zip(rounded.iter().zip(weights))
    {
        *wide = if rounded.is(weight) { master } else { *wide };
    }
}
