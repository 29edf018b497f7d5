//! A training loop over a `VarMap` that outlives any of its ranks.

use std::fmt;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;
use rankwise_collectives::site::Caller;
use rankwise_collectives::{Buffer, ProcessGroup};
use rankwise_elastic::{Batch, Config, Elastic as Job, Gradient};

use crate::host::{self, Flat};
use crate::optimizer::OptimizerState;
use crate::state::Training;
use crate::variables::{Variables, entries, gradient_of, set};
use crate::{Error, Result};

/// One rank of a data-parallel job that goes on when ranks die or join, with the same result.
/// [`rankwise_elastic::Elastic`] has the rules for the loop, and `examples/elastic_candle.rs` is a
/// whole program.
///
/// A newcomer, or a job that resumes from a checkpoint, gets every variable of the `VarMap`, and
/// the optimiser's state and learning rate. Compute anything else, such as a schedule, from
/// [`step`](Self::step). The optimiser must implement [`OptimizerState`], as candle's `SGD` and
/// this crate's [`AdamW`](crate::AdamW) do.
///
/// - If the loss depends on which samples share a batch, as under batch norm, set
///   [`Config::micro_batch_size`], so that the batches are the same for any number of ranks.
/// - Variables that change without a gradient are copied in each batch. A change to an integer
///   variable is an error.
/// - candle's CPU generator has no seed. For dropout to give the undisturbed result, draw its mask
///   from [`Batch::seed`].
/// - The `VarMap` must not gain variables after [`start`](Self::start), and [`Config::local_steps`]
///   is refused.
pub struct Elastic {
    job: Job,
    map: VarMap,
    /// Those that can have a gradient come first. Of `trainable` such, number `i` has the job's
    /// gradient `i`, and `trainable + i` for what the batches change in it.
    vars: Variables,
    trainable: usize,
    /// Whether each has ever had a gradient on this rank.
    is_weight: Vec<bool>,
    /// The others' values before the present batch.
    before: Vec<(usize, Flat)>,
}

impl Elastic {
    /// Forms the job that this process was launched in, or joins a running one. Call it once the
    /// model is built.
    ///
    /// The variables and the optimiser are then the running job's, a checkpoint's, or else rank 0's.
    #[track_caller]
    pub fn start(
        config: Config,
        vars: &VarMap,
        optimizer: &mut impl OptimizerState,
    ) -> Result<Self> {
        let _caller = Caller::here().enter();
        Self::new(None, config, vars, optimizer)
    }

    /// [`start`](Self::start) with the ranks of a group that has formed, which the job takes over.
    #[track_caller]
    pub fn start_in(
        group: Arc<ProcessGroup>,
        config: Config,
        vars: &VarMap,
        optimizer: &mut impl OptimizerState,
    ) -> Result<Self> {
        let _caller = Caller::here().enter();
        Self::new(Some(group), config, vars, optimizer)
    }

    fn new(
        group: Option<Arc<ProcessGroup>>,
        config: Config,
        map: &VarMap,
        optimizer: &mut impl OptimizerState,
    ) -> Result<Self> {
        let mut vars = Variables::sorted(entries(map));
        vars.check_each()?;
        vars.0.sort_by_key(|(_, var)| gradient(var).is_none());
        let mut gradients = Vec::from_iter(vars.0.iter().map_while(|(_, var)| gradient(var)));
        let trainable = gradients.len();
        gradients.extend(gradients.clone().into_iter().map(Gradient::rare));
        let state = &mut Training(&vars, optimizer);
        let job = match group {
            Some(group) => Job::start_in(group, config, &gradients, state)?,
            None => Job::start(config, &gradients, state)?,
        };
        let is_weight = vec![false; vars.0.len()];
        Ok(Self { job, map: map.clone(), vars, trainable, is_weight, before: Vec::new() })
    }

    /// The number of steps that have been completed. A newcomer starts at the others'.
    pub fn step(&self) -> u64 {
        self.job.step()
    }

    /// The job beneath, for its rank, size and address, for collectives, and to leave.
    pub fn inner(&mut self) -> &mut Job {
        &mut self.job
    }

    /// This rank's next batch of the step: its share, and after a death, more. `None` means that the
    /// step is complete, and the [`means`](Self::means) are there.
    ///
    /// What a batch changes in a variable that has no gradient, such as a running mean, is undone
    /// here. At the step's end all ranks make the mean of those changes.
    #[track_caller]
    pub fn next_batch(&mut self, optimizer: &mut impl OptimizerState) -> Result<Option<Batch>> {
        let _caller = Caller::here().enter();
        self.vars.check_are_all_of(&self.map, "Elastic::start; build the whole model first")?;
        for (number, old) in std::mem::take(&mut self.before) {
            self.take_change(number, old).map_err(Error::of_variable(&self.vars.0[number].0))?;
        }
        let batch = self.job.next_batch(&mut Training(&self.vars, optimizer))?;
        for (number, (_, var)) in self.vars.0.iter().enumerate() {
            if batch.is_some() && !self.is_weight[number] {
                self.before.push((number, Flat::copy_of(var)?));
            } else if batch.is_none()
                && let Some(change) = self.mean(self.trainable + number, var)?
            {
                set(var, &var.add(&change)?)?;
            }
        }
        Ok(batch)
    }

    fn take_change(&mut self, number: usize, old: Flat) -> Result<()> {
        let var = &self.vars.0[number].1;
        if self.is_weight[number] || host::read(var, |new| Ok(new.bytes() == old.view().bytes()))? {
            return Ok(());
        } else if number >= self.trainable {
            return Err(Error::DType { dtype: var.dtype(), action: "changed during a batch" });
        }
        let old = old.into_tensor(var.dims());
        host::read(&var.sub(&old)?, |change| {
            Ok(self.job.add(self.trainable + number, &change)?)
        })?;
        set(var, &old)
    }

    /// Takes the gradients of the mean loss over the present batch's samples.
    #[track_caller]
    pub fn add(&mut self, gradients: &GradStore) -> Result<()> {
        let _caller = Caller::here().enter();
        let find = |(name, var): &(String, Var)| {
            let found = gradient_of(var, gradients).and_then(|found| match gradient(var) {
                None if found.is_some() => {
                    Err(Error::DType { dtype: var.dtype(), action: "trained" })
                }
                _ => Ok(found),
            });
            found.map_err(Error::of_variable(name))
        };
        let found = self.vars.0.iter().map(find).collect::<Result<Vec<_>>>()?;
        // In this order each bucket travels while the next is filled.
        for (number, gradient) in found.into_iter().enumerate().rev() {
            let Some(gradient) = gradient else { continue };
            host::read(gradient, |mean| Ok(self.job.add(number, &mean)?))?;
            self.is_weight[number] = true;
        }
        Ok(())
    }

    /// The gradients of the mean loss over all samples of the last step, the same bits on all ranks.
    /// A variable that had none on any rank has none here, so optimisers skip it.
    pub fn means(&self) -> Result<GradStore> {
        if self.job.is_in_step() {
            let reason = "the means are there only once `next_batch` has given None";
            return Err(Error::Argument(reason.into()));
        }
        let mut means = GradStore::default();
        for (number, (_, var)) in self.vars.0[..self.trainable].iter().enumerate() {
            if let Some(mean) = self.mean(number, var)? {
                means.insert(var, mean);
            }
        }
        Ok(means)
    }

    fn mean(&self, gradient: usize, like: &Var) -> Result<Option<Tensor>> {
        if !self.job.has_mean(gradient) {
            return Ok(None);
        }
        let mut mean = Flat::zeros(like.dtype(), like.elem_count())?;
        self.job.mean(gradient, &mut mean)?;
        Ok(Some(mean.into_tensor(like.dims())))
    }

    /// Ends this rank's part after its last step, and saves a checkpoint if the job has a folder.
    #[track_caller]
    pub fn finish(&mut self, optimizer: &mut impl OptimizerState) -> Result<()> {
        let _caller = Caller::here().enter();
        Ok(self.job.finish(&mut Training(&self.vars, optimizer))?)
    }
}

fn gradient(var: &Var) -> Option<Gradient> {
    use rankwise_collectives::DType as Sent;
    let dtype = match var.dtype() {
        DType::BF16 => Sent::BF16,
        DType::F16 => Sent::F16,
        DType::F32 => Sent::F32,
        DType::F64 => Sent::F64,
        _ => return None,
    };
    Some(Gradient::new(dtype, var.elem_count()))
}

impl fmt::Debug for Elastic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Elastic")
            .field("step", &self.step())
            .field("variables", &self.vars.0.len())
            .finish_non_exhaustive()
    }
}
