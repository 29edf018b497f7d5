//! What compression has left out of this rank's sums, and the next one makes up for.
//!
//! Only the sum over the ranks has a meaning, so ranks may hand theirs over.

use std::time::{Duration, Instant};

use rankwise_collectives::{Error, ProcessGroup, ReduceOp, View};

/// A prime, so that a sample has all columns of a matrix.
const SAMPLE_STRIDE: usize = 127;

#[derive(Debug)]
pub(crate) struct Residual {
    /// The number of elements that are compressed between hosts.
    len: usize,
    /// Empty until it is needed, which on one host is never. So it may be on some ranks only.
    pub(crate) own: Vec<f32>,
    /// The sum over all ranks, if they have pooled it since the last step, and the time that took.
    pub(crate) pooled: Option<(Vec<f32>, Duration)>,
}

impl Residual {
    pub(crate) fn new(len: usize) -> Self {
        Self { len, own: Vec::new(), pooled: None }
    }

    pub(crate) fn allocated(&mut self) -> &mut [f32] {
        self.own.resize(self.len, 0.0);
        &mut self.own
    }

    /// What a step works on, since it may fail.
    pub(crate) fn copy(&self) -> Self {
        Self { len: self.len, own: self.own.clone(), pooled: None }
    }

    /// For a rank whose residual has gone into a sum that it did not see to its end.
    pub(crate) fn forget(&mut self) {
        self.own.fill(0.0);
        self.pooled = None;
    }

    /// Whether a checkpoint that is saved now would lack other ranks' parts.
    pub(crate) fn is_scattered(&self) -> bool {
        !self.own.is_empty() && self.pooled.is_none()
    }

    /// Sums it exactly. If any rank `leaves`, the others share the sum out.
    ///
    /// Otherwise each keeps its own, so that results don't depend on when checkpoints are saved.
    pub(crate) fn pool(&mut self, group: &ProcessGroup, leaves: bool) -> Result<(), Error> {
        let since = Instant::now();
        let mut sum = [&*self.allocated(), &[f32::from(leaves)]].concat();
        group.on_behalf_of("elastic_residuals", || group.all_reduce(&mut sum, ReduceOp::Sum))?;
        let leavers = sum.pop().unwrap_or(0.0) as usize;
        if leavers > 0 {
            self.share_out(&sum, group.size().saturating_sub(leavers).max(1));
        }
        self.pooled = Some((sum, since.elapsed()));
        Ok(())
    }

    /// Takes a part of a checkpoint's `sum`, unless that was of other tensors.
    pub(crate) fn resume(&mut self, sum: Vec<f32>, ranks: usize) {
        if sum.len() == self.len {
            self.share_out(&sum, ranks);
            self.pooled = Some((sum, Duration::ZERO));
        }
    }

    fn share_out(&mut self, sum: &[f32], ranks: usize) {
        self.allocated().iter_mut().zip(sum).for_each(|(own, sum)| *own = sum / ranks as f32);
    }

    /// What a checkpoint gets, and the time that was spent on it.
    pub(crate) fn saved(&self) -> (&[f32], Duration) {
        self.pooled.as_ref().map_or((&self.own, Duration::ZERO), |(sum, cost)| (sum, *cost))
    }
}

/// Drops a residual that would add more to the sum than if all `ranks` had this one's largest gradient.
///
/// A spike has left it, which the program may have skipped or clipped and must not get again. A rank
/// with no gradients can't tell, and keeps it.
pub(crate) fn drop_if_outsized(residual: &mut [f32], gradients: View<'_>, ranks: usize) {
    let dtype = gradients.dtype();
    let peaks = |stride| {
        let owed = residual.iter().step_by(stride).map(|it| f64::from(it.abs()));
        let given = gradients.bytes().chunks_exact(dtype.size()).step_by(stride);
        let given = given.map(|it| dtype.read(it).to_f64().abs() * ranks as f64);
        (owed.fold(0.0, f64::max), given.fold(0.0, f64::max))
    };
    // Only what a sample suspects is read whole.
    let (owed, given) =
        peaks(if residual.len() > SAMPLE_STRIDE.pow(2) { SAMPLE_STRIDE } else { 1 });
    if owed > given && matches!(peaks(1), (owed, given) if owed > given && given > 0.0) {
        residual.fill(0.0);
    }
}
