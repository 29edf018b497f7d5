//! The collectives of an outer step. They are one task, which needs nothing more of its caller.

use rankwise_collectives::{Compression, Error, ProcessGroup, ReduceOp};

use crate::gradients::Departures;
use crate::residual::Residual;

/// What a rank gives. It is kept until the step is complete, for another attempt after a death.
#[derive(Debug)]
pub(crate) struct Contribution {
    pub(crate) progress: Vec<f32>,
    /// The samples that it comes from, by which it is weighted.
    pub(crate) samples: u64,
    /// Empty but at the job's end.
    pub(crate) statistics: Vec<f64>,
    pub(crate) leaves: bool,
    /// This rank will save a checkpoint.
    pub(crate) saves: bool,
    pub(crate) compression: Option<Compression>,
}

#[derive(Debug)]
pub(crate) struct Outcome {
    /// The round's result: the mean progress, and then the mean statistics.
    pub(crate) means: Vec<u8>,
    pub(crate) departures: Departures,
    /// It replaces the rank's own only if the step succeeds.
    pub(crate) residual: Residual,
}

impl Outcome {
    pub(crate) fn new(residual: &Residual) -> Self {
        Self { means: Vec::new(), departures: Departures::default(), residual: residual.copy() }
    }
}

impl Contribution {
    pub(crate) fn exchange(&self, group: &ProcessGroup, out: &mut Outcome) -> Result<(), Error> {
        let compression = self.compression.filter(|_| group.spans_hosts());
        let has_residual = compression.is_some() || !out.residual.own.is_empty();
        let mut sums = [self.samples, self.leaves.into(), self.saves.into(), has_residual.into()];
        group.on_behalf_of("elastic_outer_step", || group.all_reduce(&mut sums, ReduceOp::Sum))?;
        let [samples, leavers, savers, residuals] = sums;
        out.departures =
            Departures { any_leaves: leavers > 0, any_stays: leavers < group.size() as u64 };

        let share = (self.samples as f64 / samples.max(1) as f64) as f32;
        // A newcomer's progress is of no steps, and may be anything.
        let weighted = |it: &f32| if self.samples == 0 { 0.0 } else { share * it };
        let mut mean = Vec::from_iter(self.progress.iter().map(weighted));
        match compression {
            Some(form) => {
                let residual = Some(out.residual.allocated());
                group.all_reduce_compressed(&mut mean, ReduceOp::Sum, form, residual)?;
            }
            None => group.all_reduce(&mut mean, ReduceOp::Sum)?,
        }
        out.means.extend(mean.into_iter().flat_map(f32::to_le_bytes));
        if !self.statistics.is_empty() {
            out.means.extend(self.mean_statistics(group)?.into_iter().flat_map(f64::to_le_bytes));
        }
        if leavers + savers > 0 && residuals > 0 {
            out.residual.pool(group, self.leaves)?;
        }
        Ok(())
    }

    /// A value that all ranks agree on stays as it is, which rounding would not ensure.
    fn mean_statistics(&self, group: &ProcessGroup) -> Result<Vec<f64>, Error> {
        let [mut mean, mut least, mut greatest] = [(); 3].map(|()| self.statistics.clone());
        group.all_reduce(&mut mean, ReduceOp::Avg)?;
        group.all_reduce(&mut least, ReduceOp::Min)?;
        group.all_reduce(&mut greatest, ReduceOp::Max)?;
        for ((mean, least), greatest) in mean.iter_mut().zip(least).zip(greatest) {
            *mean = if least == greatest { least } else { *mean };
        }
        Ok(mean)
    }
}

/// The two parts of [`Outcome::means`], unless it is too short for so many `weights`.
pub(crate) fn split(means: &[u8], weights: usize) -> Option<(impl Iterator<Item = f32>, Vec<f64>)> {
    let (progress, statistics) = means.split_at_checked(weights * size_of::<f32>())?;
    Some((
        progress.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)),
        statistics.as_chunks().0.iter().map(|it| f64::from_le_bytes(*it)).collect(),
    ))
}
