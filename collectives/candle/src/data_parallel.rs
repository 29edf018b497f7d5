//! Gradients averaged over ranks that each train on a part of the batch.

use std::fmt;

use candle_core::Var;
use candle_core::backprop::GradStore;
use candle_nn::VarMap;
use rankwise_collectives::ReduceOp;
use rankwise_collectives::site::Caller;

use crate::description::agree;
use crate::variables::{Variables, buckets, entries, gradient_of};
use crate::{Error, Group, Result};

/// Keeps one model the same on all ranks while each trains it on its own data.
///
/// Variables are matched by name. Gradients travel in buckets of 4 MiB, each while the next is
/// packed. candle's `backward` has no hooks, so the transfers can't overlap it.
///
/// - To accumulate gradients, `GradStore::extend` them and [`average`](Self::average) once.
/// - A variable that changes without a gradient, as batch norm's statistics do, stays each rank's
///   own. [`Group::broadcast_vars`] makes it equal again.
/// - If the `VarMap` gains a variable, `average` fails on every rank. Call [`new`](Self::new)
///   again.
pub struct DataParallel {
    group: Group,
    vars: Variables,
    map: Option<VarMap>,
}

impl DataParallel {
    /// Sets every rank's variables to rank 0's. Call it once the model is built.
    ///
    /// It fails on all ranks unless they have the same names, dtypes and shapes, on the CPU.
    #[track_caller]
    pub fn new(group: &Group, vars: &VarMap) -> Result<Self> {
        Ok(Self { map: Some(vars.clone()), ..Self::from_vars(group, entries(vars))? })
    }

    /// [`new`](Self::new) for variables that are in no `VarMap`, or for a part of one, in any order.
    #[track_caller]
    pub fn from_vars<N: Into<String>>(
        group: &Group,
        vars: impl IntoIterator<Item = (N, Var)>,
    ) -> Result<Self> {
        let _caller = Caller::here().enter();
        let vars = vars.into_iter().map(|(name, var)| (name.into(), var)).collect();
        let vars = Variables::agree_on(group, vars)?;
        vars.broadcast(group, 0)?;
        Ok(Self { group: group.clone(), vars, map: None })
    }

    /// Replaces each variable's gradient by its average over the ranks, the same bits on all.
    ///
    /// A rank that has no gradient for a variable counts as zero, and gets one. A variable that has
    /// none on any rank stays without, so optimisers skip it. On an error, `gradients` is unchanged.
    #[track_caller]
    pub fn average(&self, gradients: &mut GradStore) -> Result<()> {
        self.reduce(gradients, ReduceOp::Avg)
    }

    /// [`average`](Self::average) without the division: for losses that are already divided by the
    /// size of the whole batch, as they must be when the ranks' parts are unequal.
    #[track_caller]
    pub fn sum(&self, gradients: &mut GradStore) -> Result<()> {
        self.reduce(gradients, ReduceOp::Sum)
    }

    #[track_caller]
    fn reduce(&self, gradients: &mut GradStore, op: ReduceOp) -> Result<()> {
        let _caller = Caller::here().enter();
        let group = self.group.process_group();
        let mut present = agree(group, self.find(gradients))?;
        if group.size() == 1 {
            return Ok(());
        }
        group.all_reduce(&mut present, ReduceOp::Or)?;
        let used = self.vars.0.iter().zip(present).filter(|(_, present)| *present);
        let buckets = buckets(used.map(|((_, var), _)| var));
        // Each bucket travels while the next is packed.
        let started = buckets
            .iter()
            .map(|bucket| Ok(group.start_all_reduce(bucket.pack(|var| gradients.get(var))?, op)));
        let started = started.collect::<Result<Vec<_>>>()?;
        let mut reduced = Vec::new();
        for (bucket, work) in buckets.iter().zip(started) {
            let data = work.wait().map_err(rankwise_collectives::Error::from)?;
            reduced.extend(bucket.unpack(data)?);
        }
        for (var, gradient) in reduced {
            gradients.insert(var, gradient);
        }
        Ok(())
    }

    /// For each variable, whether this rank has a gradient for it.
    fn find(&self, gradients: &GradStore) -> Result<Vec<bool>> {
        if let Some(map) = &self.map {
            self.vars.check_are_all_of(map, "DataParallel::new; call that again")?;
        }
        let has_one = |var| Ok(gradient_of(var, gradients)?.is_some());
        self.vars
            .0
            .iter()
            .map(|(name, var)| has_one(var).map_err(Error::of_variable(name)))
            .collect()
    }
}

impl fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataParallel")
            .field("group", &self.group)
            .field("variables", &self.vars.0.len())
            .finish_non_exhaustive()
    }
}
