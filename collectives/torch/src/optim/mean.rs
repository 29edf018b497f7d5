//! The mean of gradients that lie in the ranks' shared memory, with the bits of an all-reduce.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use rankwise_collectives::{DType, bf16, f16};

use super::cores::{self, BLOCK};
use super::element::{Element, STRIPE, at, at_mut, float_named};
use super::rule::Float;

/// Fills `mean`, which is at most a stripe, from the elements at `start` of each of `sources`.
/// Those of the `ranks` that have no source count as zeros.
///
/// # Safety
/// As for [`at`], for each source.
#[inline(always)]
pub(super) unsafe fn fold<G: Element>(
    sources: &[usize],
    ranks: usize,
    start: usize,
    mean: &mut [G::Wide],
) {
    let (len, mut next) = (mean.len(), [G::Wide::ZERO; STRIPE]);
    let Some((&first, others)) = sources.split_first() else { return mean.fill(G::Wide::ZERO) };
    // SAFETY: the caller's promise.
    G::widen(unsafe { at(first, start, len) }, mean);
    for &source in others {
        // SAFETY: the caller's promise.
        G::widen(unsafe { at(source, start, len) }, &mut next[..len]);
        for (sum, &next) in mean.iter_mut().zip(&next) {
            *sum = *sum + next;
        }
    }
    let (divisor, factor) = (G::Wide::of(ranks as f64), G::Wide::of((ranks as f64).recip()));
    if ranks.is_power_of_two() {
        mean.iter_mut().for_each(|it| *it = *it * factor);
    } else {
        mean.iter_mut().for_each(|it| *it = *it / divisor);
    }
    if G::IS_NARROW && ranks > 1 {
        let rounded = &mut [G::default(); STRIPE][..len];
        G::narrow(mean, rounded);
        G::widen(rounded, mean);
    }
}

/// `output` is an address and a length. The sources are as long, and all are left alone meanwhile.
#[pyfunction]
pub(super) fn write_mean(
    py: Python<'_>,
    dtype: &str,
    sources: Vec<usize>,
    ranks: usize,
    output: (usize, usize),
    threads: usize,
) -> PyResult<()> {
    fn write<G: Element>(
        sources: &[usize],
        ranks: usize,
        (output, len): (usize, usize),
        threads: usize,
    ) {
        cores::share(len.div_ceil(BLOCK), len * size_of::<G>(), threads, |block| {
            for start in (block * BLOCK..len.min((block + 1) * BLOCK)).step_by(STRIPE) {
                let mean = &mut [G::Wide::ZERO; STRIPE][..STRIPE.min(len - start)];
                // SAFETY: only this package calls this, and each block goes to one thread.
                unsafe {
                    fold::<G>(sources, ranks, start, mean);
                    G::narrow(mean, at_mut(output, start, mean.len()));
                }
            }
        });
    }
    let write = match float_named(dtype)? {
        DType::F16 => write::<f16>,
        DType::BF16 => write::<bf16>,
        DType::F64 => write::<f64>,
        _ => write::<f32>,
    };
    py.detach(|| write(&sources, ranks, output, threads));
    Ok(())
}
