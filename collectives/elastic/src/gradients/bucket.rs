//! Tensors of one dtype that are summed over the ranks in one collective.

use std::ops::Range;
use std::sync::Arc;

use rankwise_collectives::{
    Buffer, BufferMut, Compression, DType, HostBuffer, ProcessGroup, ReduceOp, Work,
};

use super::scale::{self, Kernel};
use crate::error::{Error, Result, system};
use crate::residual::{Residual, drop_if_outsized};

const HOME: &str = "a bucket's sums are used only after it has been waited for";

/// The rank's own sum is kept, since a reduction that fails leaves nothing of use.
#[derive(Debug)]
pub(super) struct Sums {
    pub(super) own: HostBuffer,
    pub(super) total: HostBuffer,
    /// The reduction's copy of the residual, which counts only if the step completes.
    pub(super) residual: Vec<f32>,
}

/// A tensor's part of a bucket.
#[derive(Debug)]
pub(super) struct Part {
    pub(super) tensor: usize,
    pub(super) bytes: Range<usize>,
    /// Its place in the rank's residual, which is empty if it is not compressed.
    pub(super) residual: Range<usize>,
    own: Own,
    is_in_batch: bool,
}

/// What a part of the rank's own sum holds.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Own {
    Zero,
    ThisStep,
    EarlierStep,
}

#[derive(Debug)]
pub(super) struct Bucket {
    pub(super) parts: Vec<Part>,
    /// It is reduced in every step, and not just when some rank turns out to have used it.
    pub(super) is_regular: bool,
    /// A tensor got more after the reduction had begun, which must therefore be repeated.
    pub(super) is_outdated: bool,
    /// That has happened before, so it waits for the batch's end.
    is_unpredictable: bool,
    /// How many parts the batch has not added to.
    missing: usize,
    kernel: Kernel,
    pub(super) compression: Option<Compression>,
    sums: Option<Sums>,
    work: Option<Work<Sums>>,
}

impl Bucket {
    /// `tensors` are each one's number and length.
    pub(super) fn new(dtype: DType, tensors: &[(usize, usize)], is_regular: bool) -> Result<Self> {
        let refusal = || Error::Usage(format!("a gradient can't be {dtype}"));
        let kernel = scale::kernel(dtype).ok_or_else(refusal)?;
        let len = tensors.iter().fold(0, |sum: usize, (_, len)| sum.saturating_add(*len));
        let zeroed = || HostBuffer::zeroed(dtype, len).map_err(system);
        let sums = Some(Sums { own: zeroed()?, total: zeroed()?, residual: Vec::new() });
        let parts = tensors.iter().scan(0, |end, &(tensor, len)| {
            let bytes = std::mem::replace(end, *end + len * dtype.size())..*end;
            Some(Part { tensor, bytes, residual: 0..0, own: Own::Zero, is_in_batch: false })
        });
        let (parts, (is_outdated, is_unpredictable, missing, compression, work)) =
            (parts.collect(), Default::default());
        Ok(Self {
            parts,
            is_regular,
            is_outdated,
            is_unpredictable,
            missing,
            kernel,
            compression,
            sums,
            work,
        })
    }

    pub(super) fn sums(&self) -> &Sums {
        self.sums.as_ref().expect(HOME)
    }

    pub(super) fn sums_mut(&mut self) -> &mut Sums {
        self.sums.as_mut().expect(HOME)
    }

    pub(super) fn begin_step(&mut self) {
        for part in self.parts.iter_mut().filter(|it| it.own == Own::ThisStep) {
            part.own = Own::EarlierStep;
        }
    }

    pub(super) fn begin_batch(&mut self) {
        self.parts.iter_mut().for_each(|part| part.is_in_batch = false);
        self.missing = self.parts.len();
    }

    pub(super) fn is_complete(&self) -> bool {
        self.missing == 0 && !self.is_unpredictable
    }

    /// The tensors that this rank has added to in this step.
    pub(super) fn used(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().filter(|part| part.own == Own::ThisStep).map(|part| part.tensor)
    }

    pub(super) fn add(&mut self, part: usize, bytes: &[u8], weight: f64) {
        if self.work.is_some() {
            (self.is_outdated, self.is_unpredictable) = (true, true);
            let _the_next_collective_repeats_it = self.wait();
        }
        let (part, sums) = (&mut self.parts[part], self.sums.as_mut().expect(HOME));
        let adds = std::mem::replace(&mut part.own, Own::ThisStep) == Own::ThisStep;
        sums.own
            .view_mut()
            .write(|own| (self.kernel)(&mut own[part.bytes.clone()], bytes, weight, adds));
        self.missing -= usize::from(!std::mem::replace(&mut part.is_in_batch, true));
    }

    pub(super) fn start(&mut self, group: &Arc<ProcessGroup>, residual: &mut Residual) {
        let mut sums = self.sums.take().expect(HOME);
        for part in self.parts.iter_mut().filter(|it| it.own == Own::EarlierStep) {
            sums.own.view_mut().write(|own| own[part.bytes.clone()].fill(0));
            part.own = Own::Zero;
        }
        self.is_outdated = false;
        sums.residual.clear();
        let compression = self.compression.filter(|_| group.spans_hosts());
        if compression.is_some() {
            let residual = residual.allocated();
            self.parts.iter().for_each(|it| sums.residual.extend(&residual[it.residual.clone()]));
        }
        let bytes = sums.own.view().bytes().len();
        self.work = Some(group.start_task(sums, bytes, move |group, sums| {
            let Sums { own, total, residual } = sums;
            // If the round's header has failed, another rank may still need the last step's total.
            group.error().map_or(Ok(()), Err)?;
            if let Some(form) = compression {
                drop_if_outsized(residual, own.view(), group.size());
                total.view_mut().write(|total| total.copy_from_slice(own.view().bytes()));
                return group.all_reduce_compressed(total, ReduceOp::Sum, form, Some(residual));
            }
            // Unlike `all_reduce`, it has an output of its own, which saves a pass over the bucket.
            group.all_reduce_update(own, total, ReduceOp::Sum, |piece| {
                let (sum, total) = piece.into_bytes();
                total.copy_from_slice(sum);
                Ok(())
            })
        }));
    }

    /// Copies out any new residuals. An unused tensor keeps its old one, as its sum is thrown away.
    pub(super) fn commit(&self, residual: &mut [f32], used: &[u8]) {
        let mut rest = &self.sums().residual[..];
        for part in &self.parts {
            let new = rest.split_off(..part.residual.len()).filter(|_| used[part.tensor] != 0);
            new.inspect(|new| residual[part.residual.clone()].copy_from_slice(new));
        }
    }

    pub(super) fn wait(&mut self) -> Result<()> {
        match self.work.take().map(Work::wait) {
            None => {}
            Some(Ok(sums)) => self.sums = Some(sums),
            Some(Err(failed)) => {
                let error = failed.error().clone();
                self.sums = failed.into_buffer();
                return Err(error.into());
            }
        }
        Ok(())
    }
}
