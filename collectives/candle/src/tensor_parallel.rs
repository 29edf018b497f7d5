//! Collectives with gradients, for layers that are split over ranks.

use std::sync::Mutex;

use candle_core::shape::Dim;
use candle_core::{CpuStorage, CustomOp1, Layout, Shape, Tensor};
use rankwise_collectives::ReduceOp;
use rankwise_collectives::site::Caller;

use crate::description::sites;
use crate::host::Flat;
use crate::{Error, Group, Result};

/// # Tensor parallelism
///
/// These pass gradients, on the understanding that every rank computes the same loss from the same
/// *replicated* values, and calls `backward` on it.
///
/// All ranks must use every [`fan_out`](Self::fan_out) in the same order, or the backward pass
/// fails.
impl Group {
    /// Marks a replicated tensor as the input of work that differs by rank. The value stays, and
    /// the backward pass sums its gradient over the ranks.
    #[track_caller]
    pub fn fan_out(&self, tensor: &Tensor) -> Result<Tensor> {
        let (group, number, caller) = (self.clone(), self.count_fan_out(), Caller::here());
        attach(tensor, Flat::copy_of(tensor)?, tensor.shape(), move |gradient| {
            let _caller = caller.enter();
            // candle's order follows each rank's own graph, and gradients may have equal shapes.
            let mut numbers = vec![0; group.size()];
            group.process_group().all_gather(&[number], &mut numbers)?;
            if let Some(rank) = numbers.iter().position(|&other| other != numbers[0]) {
                return Err(Error::Mismatch(format!(
                    "rank {rank}'s backward pass came to another fan_out than rank 0's; \
                     all ranks must use every fan_out, in the same order{}",
                    sites(group.process_group(), [rank, 0])?
                )));
            }
            group.all_reduce(gradient, ReduceOp::Sum)
        })
    }

    /// The sum of all ranks' partial results, replicated. Each gets its whole gradient.
    #[track_caller]
    pub fn sum_partials(&self, tensor: &Tensor) -> Result<Tensor> {
        let sum = self.all_reduce_flat(tensor, ReduceOp::Sum)?;
        attach(tensor, sum, tensor.shape(), |gradient| Ok(gradient.clone()))
    }

    /// All ranks' shards concatenated along `dim`, replicated. Each gets its part of the gradient.
    #[track_caller]
    pub fn join_shards(&self, tensor: &Tensor, dim: impl Dim + Copy) -> Result<Tensor> {
        let _caller = Caller::here().enter();
        let joined = self.all_gather(tensor, dim)?;
        let dim = dim.to_index(tensor.shape(), "join_shards")?;
        let mut lengths = vec![0; self.size()];
        self.process_group().all_gather(&[tensor.dims()[dim] as u64], &mut lengths)?;
        let (start, len) = (lengths[..self.rank()].iter().sum::<u64>(), tensor.dims()[dim]);
        attach(tensor, Flat::copy_of(&joined)?, joined.shape(), move |gradient| {
            Ok(gradient.narrow(dim, start as usize, len)?)
        })
    }
}

/// `value` as a function of `input`, whose gradient `backward` makes from the value's.
fn attach<F>(input: &Tensor, value: Flat, shape: &Shape, backward: F) -> Result<Tensor>
where
    F: Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
{
    let value = Some((value.into_storage(), shape.clone())).into();
    Ok(input.apply_op1(Computed { value, backward })?)
}

struct Computed<F> {
    value: Mutex<Option<(CpuStorage, Shape)>>,
    backward: F,
}

impl<F: Fn(&Tensor) -> Result<Tensor>> CustomOp1 for Computed<F> {
    fn name(&self) -> &'static str {
        "rankwise collective"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        let value = self.value.lock().ok().and_then(|mut value| value.take());
        value.ok_or_else(|| candle_core::Error::msg("a collective's forward pass ran twice"))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        Ok(Some((self.backward)(gradient)?))
    }
}
