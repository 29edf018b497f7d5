//! The collectives on arrays, each as a [`Job`].

use std::slice;

use pyo3::prelude::*;
use rankwise_collectives::{Error, ProcessGroup};

use super::arguments::{Compress, Counts, Op, Rank};
use super::job::Job;
use super::memory::Access::{self, Read, ReadAsMut, Write};
use super::memory::{Array, Holds, separate};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// One call, while its arguments are being taken.
#[derive(Debug)]
pub(super) struct Call {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) holds: Holds,
}

/// A call's inputs or its outputs.
pub(super) trait Arrays: Send + 'static {
    fn all(&self) -> &[Array];

    fn all_mut(&mut self) -> &mut [Array];
}

impl Arrays for () {
    fn all(&self) -> &[Array] {
        &[]
    }

    fn all_mut(&mut self) -> &mut [Array] {
        &mut []
    }
}

impl Arrays for Array {
    fn all(&self) -> &[Array] {
        slice::from_ref(self)
    }

    fn all_mut(&mut self) -> &mut [Array] {
        slice::from_mut(self)
    }
}

impl Arrays for Vec<Array> {
    fn all(&self) -> &[Array] {
        self
    }

    fn all_mut(&mut self) -> &mut [Array] {
        self
    }
}

struct OnArrays<I, O, F> {
    inputs: I,
    outputs: O,
    body: F,
}

impl<I: Arrays, O: Arrays, F> OnArrays<I, O, F> {
    #[inline]
    fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.inputs.all().iter().chain(self.outputs.all())
    }

    #[inline]
    fn arrays_mut(&mut self) -> impl Iterator<Item = &mut Array> {
        self.inputs.all_mut().iter_mut().chain(self.outputs.all_mut())
    }
}

impl<I: Arrays, O: Arrays, F> Job for OnArrays<I, O, F>
where
    F: FnMut(&ProcessGroup, &I, &mut O) -> Result<(), Error> + Send + 'static,
{
    fn bytes(&self) -> usize {
        self.arrays().map(Array::bytes).fold(0, usize::saturating_add)
    }

    #[inline]
    fn is_compound(&self) -> bool {
        self.arrays().any(Array::is_staged)
    }

    #[inline]
    fn run(&mut self, group: &ProcessGroup) -> Result<(), Error> {
        let is_staged = self.is_compound();
        if is_staged {
            self.arrays_mut().for_each(Array::copy_in);
        }
        (self.body)(group, &self.inputs, &mut self.outputs)?;
        if is_staged {
            self.arrays_mut().for_each(|array| array.copy_out(usize::MAX));
        }
        Ok(())
    }
}

#[inline]
pub(super) fn job<I: Arrays, O: Arrays>(
    mut inputs: I,
    mut outputs: O,
    body: impl FnMut(&ProcessGroup, &I, &mut O) -> Result<(), Error> + Send + 'static,
) -> PyResult<impl Job> {
    separate(inputs.all_mut(), outputs.all_mut())?;
    Ok(OnArrays { inputs, outputs, body })
}

/// How the root's array is used, or another rank's.
#[inline]
fn written_if(is_written: bool) -> Access {
    if is_written { Write } else { ReadAsMut }
}

impl Call {
    #[inline]
    fn pair(&mut self, input: Object, output: Object) -> PyResult<(Array, Array)> {
        let input = self.holds.take(input, "the input", Read)?;
        let output = self.holds.take(output, "the output", Write)?;
        Ok((input, output))
    }

    fn pairs(&mut self, inputs: Object, outputs: Object) -> PyResult<(Vec<Array>, Vec<Array>)> {
        let inputs = self.holds.take_all(inputs, "inputs", Read)?;
        let outputs = self.holds.take_all(outputs, "outputs", Write)?;
        Ok((inputs, outputs))
    }

    fn gathering(
        &mut self,
        input: Object,
        output: Object,
        root: usize,
    ) -> PyResult<(Array, Array)> {
        if self.rank == root {
            return self.pair(input, output);
        }
        Ok((self.holds.take(input, "the input", Read)?, Array::absent()))
    }

    fn scattering(
        &mut self,
        input: Object,
        output: Object,
        root: usize,
    ) -> PyResult<(Array, Array)> {
        if self.rank == root {
            return self.pair(input, output);
        }
        Ok((Array::absent(), self.holds.take(output, "the output", Write)?))
    }

    #[inline]
    pub(super) fn barrier(&mut self) -> PyResult<impl Job + use<>> {
        job((), (), |group, (), ()| group.barrier())
    }

    #[inline]
    pub(super) fn broadcast(&mut self, data: Object, root: Rank) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let data = self.holds.take(data, "the data", written_if(self.rank != root))?;
        job((), data, move |group, (), data| group.broadcast(data, root))
    }

    pub(super) fn broadcast_coalesced(
        &mut self,
        arrays: Object,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let arrays = self.holds.take_all(arrays, "arrays", written_if(self.rank != root))?;
        job((), arrays, move |group, (), arrays| group.broadcast_coalesced(arrays, root))
    }

    #[inline]
    pub(super) fn all_reduce(
        &mut self,
        data: Object,
        op: Op,
        compress: Compress,
        residual: Option<Object>,
    ) -> PyResult<impl Job + use<>> {
        let data = self.holds.take(data, "the data", Write)?;
        let op = op.get("op")?;
        job((), self.summed(None, data, compress, residual)?, move |group, (), summed| {
            summed.lend(|data, lossy| match lossy {
                None => group.all_reduce(data, op),
                Some((form, residual)) => group.all_reduce_compressed(data, op, form, residual),
            })
        })
    }

    pub(super) fn all_reduce_coalesced(
        &mut self,
        arrays: Object,
        op: Op,
    ) -> PyResult<impl Job + use<>> {
        let arrays = self.holds.take_all(arrays, "arrays", Write)?;
        let op = op.get("op")?;
        job((), arrays, move |group, (), arrays| group.all_reduce_coalesced(arrays, op))
    }

    pub(super) fn reduce(
        &mut self,
        data: Object,
        op: Op,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let data = self.holds.take(data, "the data", written_if(self.rank == root))?;
        let op = op.get("op")?;
        job((), data, move |group, (), data| group.reduce(data, op, root))
    }

    pub(super) fn all_gather(
        &mut self,
        input: Object,
        output: Object,
    ) -> PyResult<impl Job + use<>> {
        let (input, output) = self.pair(input, output)?;
        job(input, output, |group, input, output| group.all_gather(input, output))
    }

    pub(super) fn all_gather_uneven(
        &mut self,
        input: Object,
        output: Object,
        counts: Counts,
    ) -> PyResult<impl Job + use<>> {
        let (input, output) = self.pair(input, output)?;
        let counts = counts.get("counts")?;
        job(input, output, move |group, input, output| {
            group.all_gather_uneven(input, output, &counts)
        })
    }

    pub(super) fn all_gather_in_place(&mut self, data: Object) -> PyResult<impl Job + use<>> {
        let data = self.holds.take(data, "the data", Write)?;
        job((), data, |group, (), data| group.all_gather_in_place(data))
    }

    pub(super) fn all_gather_coalesced(
        &mut self,
        inputs: Object,
        outputs: Object,
    ) -> PyResult<impl Job + use<>> {
        let (inputs, outputs) = self.pairs(inputs, outputs)?;
        job(inputs, outputs, |group, inputs, outputs| group.all_gather_coalesced(inputs, outputs))
    }

    pub(super) fn gather(
        &mut self,
        input: Object,
        output: Object,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let (input, output) = self.gathering(input, output, root)?;
        job(input, output, move |group, input, output| group.gather(input, output, root))
    }

    pub(super) fn gather_uneven(
        &mut self,
        input: Object,
        output: Object,
        counts: Counts,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let (input, output) = self.gathering(input, output, root)?;
        let counts = counts.get("counts")?;
        job(input, output, move |group, input, output| {
            group.gather_uneven(input, output, &counts, root)
        })
    }

    pub(super) fn scatter(
        &mut self,
        input: Object,
        output: Object,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let (input, output) = self.scattering(input, output, root)?;
        job(input, output, move |group, input, output| group.scatter(input, output, root))
    }

    pub(super) fn scatter_uneven(
        &mut self,
        input: Object,
        output: Object,
        counts: Counts,
        root: Rank,
    ) -> PyResult<impl Job + use<>> {
        let root = root.get("root")?;
        let (input, output) = self.scattering(input, output, root)?;
        let counts = counts.get("counts")?;
        job(input, output, move |group, input, output| {
            group.scatter_uneven(input, output, &counts, root)
        })
    }

    pub(super) fn reduce_scatter(
        &mut self,
        input: Object,
        output: Object,
        op: Op,
        compress: Compress,
        residual: Option<Object>,
    ) -> PyResult<impl Job + use<>> {
        let (input, output) = self.pair(input, output)?;
        let op = op.get("op")?;
        let summed = self.summed(Some(&input), output, compress, residual)?;
        job(input, summed, move |group, input, summed| {
            summed.lend(|output, lossy| match lossy {
                None => group.reduce_scatter(input, output, op),
                Some((form, residual)) => {
                    group.reduce_scatter_compressed(input, output, op, form, residual)
                }
            })
        })
    }

    pub(super) fn reduce_scatter_uneven(
        &mut self,
        input: Object,
        output: Object,
        counts: Counts,
        op: Op,
    ) -> PyResult<impl Job + use<>> {
        let (input, output) = self.pair(input, output)?;
        let (counts, op) = (counts.get("counts")?, op.get("op")?);
        job(input, output, move |group, input, output| {
            group.reduce_scatter_uneven(input, output, &counts, op)
        })
    }

    pub(super) fn reduce_scatter_coalesced(
        &mut self,
        inputs: Object,
        outputs: Object,
        op: Op,
    ) -> PyResult<impl Job + use<>> {
        let (inputs, outputs) = self.pairs(inputs, outputs)?;
        let op = op.get("op")?;
        job(inputs, outputs, move |group, inputs, outputs| {
            group.reduce_scatter_coalesced(inputs, outputs, op)
        })
    }

    pub(super) fn all_to_all(
        &mut self,
        input: Object,
        output: Object,
    ) -> PyResult<impl Job + use<>> {
        let (input, output) = self.pair(input, output)?;
        job(input, output, |group, input, output| group.all_to_all(input, output))
    }

    pub(super) fn all_to_all_uneven(
        &mut self,
        input: Object,
        output: Object,
        send_counts: Counts,
        recv_counts: Counts,
    ) -> PyResult<impl Job + use<>> {
        let (input, output) = self.pair(input, output)?;
        let sent = send_counts.get("send_counts")?;
        let received = recv_counts.get("recv_counts")?;
        job(input, output, move |group, input, output| {
            group.all_to_all_uneven(input, output, &sent, &received)
        })
    }
}
