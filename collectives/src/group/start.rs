//! The asynchronous operations, which own their buffers until they are done.

use std::sync::Arc;

use rankwise_devices::{Buffer, BufferMut};

use super::ProcessGroup;
use super::blocking::{views, views_mut};
use crate::device::{Operands, Request};
use crate::engine::Engine;
use crate::work::Slot;
use crate::{Error, Received, ReduceOp, Work};

fn bytes(buffer: &impl Buffer) -> usize {
    buffer.view().bytes().len()
}

fn all_bytes(buffers: &[impl Buffer]) -> usize {
    buffers.iter().map(bytes).sum()
}

/// Asynchronous operations.
///
/// Each does what its blocking form does, and takes its place in the group's order at this call.
/// Every error, a bad argument included, comes through the [`Work`].
impl ProcessGroup {
    /// Work that has failed already, in a forked child.
    pub(super) fn inherited<T, B>(&self, buffers: B) -> Work<T, B> {
        let slot = Slot::new();
        slot.fail(Error::Forked, buffers, &self.health);
        Work::new(slot, self.queue.driver())
    }

    pub(super) fn start<B: Send + 'static>(
        &self,
        bytes: usize,
        buffers: B,
        body: impl FnMut(&mut Engine, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        match self.check_process() {
            Ok(()) => self.queue.start(buffers, bytes, body),
            Err(_) => self.inherited(buffers),
        }
    }

    /// Starts an operation of your own. `task` runs in the group's order, and the blocking
    /// collectives that it calls take its place there, so one may depend on the result of another.
    ///
    /// They must be on host buffers, and the task cannot start further ones. `bytes` is roughly how
    /// much it moves, which decides whether a thread is woken for it.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use rankwise_collectives::{ProcessGroup, ReduceOp};
    /// let world = Arc::new(ProcessGroup::from_env()?);
    /// let scaled = world.start_task(vec![1f32, 4.0], 8, |world, data| {
    ///     let mut largest = [data.iter().copied().fold(0.0, f32::max)];
    ///     world.all_reduce(&mut largest, ReduceOp::Max)?;
    ///     data.iter_mut().for_each(|it| *it /= largest[0]);
    ///     world.all_reduce(data, ReduceOp::Avg)
    /// });
    /// assert_eq!(scaled.wait()?, [0.25, 1.0]);
    /// # Ok::<(), rankwise_collectives::Error>(())
    /// ```
    pub fn start_task<B: Send + 'static>(
        self: &Arc<Self>,
        buffers: B,
        bytes: usize,
        mut task: impl FnMut(&Self, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        if self.check_process().is_err() {
            return self.inherited(buffers);
        }
        let group = self.clone();
        self.queue.start_task(buffers, bytes, move |buffers| task(&group, buffers))
    }

    /// Starts [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Work<()> {
        self.start(0, (), |engine, ()| engine.barrier())
    }

    /// Starts [`broadcast`](Self::broadcast).
    pub fn start_broadcast<B: BufferMut + Send + 'static>(
        &self,
        mut data: B,
        root: usize,
    ) -> Work<B> {
        if let Some(operands) = Operands::one(&mut data) {
            return self.start_on_device(Request::Broadcast { root }, operands, data);
        }
        self.start(bytes(&data), data, move |engine, data| engine.broadcast(data.view_mut(), root))
    }

    /// Starts [`broadcast_coalesced`](Self::broadcast_coalesced).
    pub fn start_broadcast_coalesced<B: BufferMut + Send + 'static>(
        &self,
        mut tensors: Vec<B>,
        root: usize,
    ) -> Work<Vec<B>> {
        if let Some(operands) = Operands::list(&mut tensors) {
            return self.start_on_device(Request::Broadcast { root }, operands, tensors);
        }
        self.start(all_bytes(&tensors), tensors, move |engine, tensors| {
            engine.broadcast_coalesced(&mut views_mut(tensors), root)
        })
    }

    /// Starts [`all_reduce`](Self::all_reduce).
    pub fn start_all_reduce<B: BufferMut + Send + 'static>(
        &self,
        mut data: B,
        op: ReduceOp,
    ) -> Work<B> {
        if let Some(operands) = Operands::one(&mut data) {
            return self.start_on_device(Request::AllReduce { op }, operands, data);
        }
        self.start(bytes(&data), data, move |engine, data| engine.all_reduce(data.view_mut(), op))
    }

    /// Starts [`all_reduce_coalesced`](Self::all_reduce_coalesced).
    pub fn start_all_reduce_coalesced<B: BufferMut + Send + 'static>(
        &self,
        mut tensors: Vec<B>,
        op: ReduceOp,
    ) -> Work<Vec<B>> {
        if let Some(operands) = Operands::list(&mut tensors) {
            return self.start_on_device(Request::AllReduce { op }, operands, tensors);
        }
        self.start(all_bytes(&tensors), tensors, move |engine, tensors| {
            engine.all_reduce_coalesced(&mut views_mut(tensors), op)
        })
    }

    /// Starts [`reduce`](Self::reduce).
    pub fn start_reduce<B: BufferMut + Send + 'static>(
        &self,
        mut data: B,
        op: ReduceOp,
        root: usize,
    ) -> Work<B> {
        if let Some(operands) = Operands::one(&mut data) {
            return self.start_on_device(Request::Reduce { op, root }, operands, data);
        }
        self.start(bytes(&data), data, move |engine, data| engine.reduce(data.view_mut(), op, root))
    }

    /// Starts [`all_gather`](Self::all_gather).
    pub fn start_all_gather<I, O>(&self, input: I, mut output: O) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::AllGather { counts: None },
                operands,
                (input, output),
            );
        }
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.all_gather(Some(I::view(input)), output.view_mut(), None)
            },
        )
    }

    /// Starts [`all_gather_uneven`](Self::all_gather_uneven).
    pub fn start_all_gather_uneven<I, O>(
        &self,
        input: I,
        mut output: O,
        counts: &[usize],
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::AllGather { counts: Some(counts) },
                operands,
                (input, output),
            );
        }
        let counts = counts.to_vec();
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.all_gather(Some(I::view(input)), output.view_mut(), Some(&counts))
            },
        )
    }

    /// Starts [`all_gather_in_place`](Self::all_gather_in_place).
    pub fn start_all_gather_in_place<B: BufferMut + Send + 'static>(&self, mut data: B) -> Work<B> {
        if let Some(operands) = Operands::one(&mut data) {
            return self.start_on_device(Request::AllGather { counts: None }, operands, data);
        }
        self.start(bytes(&data), data, move |engine, data| {
            engine.all_gather(None, data.view_mut(), None)
        })
    }

    /// Starts [`all_gather_coalesced`](Self::all_gather_coalesced).
    pub fn start_all_gather_coalesced<I, O>(
        &self,
        inputs: Vec<I>,
        mut outputs: Vec<O>,
    ) -> Work<(Vec<I>, Vec<O>)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::lists(&inputs, &mut outputs) {
            return self.start_on_device(
                Request::AllGather { counts: None },
                operands,
                (inputs, outputs),
            );
        }
        self.start(
            all_bytes(&inputs) + all_bytes(&outputs),
            (inputs, outputs),
            move |engine, (inputs, outputs)| {
                engine.all_gather_coalesced(&views(inputs), &mut views_mut(outputs))
            },
        )
    }

    /// Starts [`gather`](Self::gather).
    pub fn start_gather<I, O>(&self, input: I, mut output: O, root: usize) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::Gather { counts: None, root },
                operands,
                (input, output),
            );
        }
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.gather(I::view(input), output.view_mut(), None, root)
            },
        )
    }

    /// Starts [`gather_uneven`](Self::gather_uneven).
    pub fn start_gather_uneven<I, O>(
        &self,
        input: I,
        mut output: O,
        counts: &[usize],
        root: usize,
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::Gather { counts: Some(counts), root },
                operands,
                (input, output),
            );
        }
        let counts = counts.to_vec();
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.gather(I::view(input), output.view_mut(), Some(&counts), root)
            },
        )
    }

    /// Starts [`scatter`](Self::scatter).
    pub fn start_scatter<I, O>(&self, input: I, mut output: O, root: usize) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::Scatter { counts: None, root },
                operands,
                (input, output),
            );
        }
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.scatter(I::view(input), output.view_mut(), None, root)
            },
        )
    }

    /// Starts [`scatter_uneven`](Self::scatter_uneven).
    pub fn start_scatter_uneven<I, O>(
        &self,
        input: I,
        mut output: O,
        counts: &[usize],
        root: usize,
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::Scatter { counts: Some(counts), root },
                operands,
                (input, output),
            );
        }
        let counts = counts.to_vec();
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.scatter(I::view(input), output.view_mut(), Some(&counts), root)
            },
        )
    }

    /// Starts [`reduce_scatter`](Self::reduce_scatter).
    pub fn start_reduce_scatter<I, O>(&self, input: I, mut output: O, op: ReduceOp) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::ReduceScatter { counts: None, op },
                operands,
                (input, output),
            );
        }
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.reduce_scatter(I::view(input), output.view_mut(), None, op)
            },
        )
    }

    /// Starts [`reduce_scatter_uneven`](Self::reduce_scatter_uneven).
    pub fn start_reduce_scatter_uneven<I, O>(
        &self,
        input: I,
        mut output: O,
        counts: &[usize],
        op: ReduceOp,
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::ReduceScatter { counts: Some(counts), op },
                operands,
                (input, output),
            );
        }
        let counts = counts.to_vec();
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.reduce_scatter(I::view(input), output.view_mut(), Some(&counts), op)
            },
        )
    }

    /// Starts [`reduce_scatter_coalesced`](Self::reduce_scatter_coalesced).
    pub fn start_reduce_scatter_coalesced<I, O>(
        &self,
        inputs: Vec<I>,
        mut outputs: Vec<O>,
        op: ReduceOp,
    ) -> Work<(Vec<I>, Vec<O>)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::lists(&inputs, &mut outputs) {
            return self.start_on_device(
                Request::ReduceScatter { counts: None, op },
                operands,
                (inputs, outputs),
            );
        }
        self.start(
            all_bytes(&inputs) + all_bytes(&outputs),
            (inputs, outputs),
            move |engine, (inputs, outputs)| {
                engine.reduce_scatter_coalesced(&views(inputs), &mut views_mut(outputs), op)
            },
        )
    }

    /// Starts [`all_to_all`](Self::all_to_all).
    pub fn start_all_to_all<I, O>(&self, input: I, mut output: O) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::AllToAll { counts: None },
                operands,
                (input, output),
            );
        }
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.all_to_all(I::view(input), output.view_mut(), None)
            },
        )
    }

    /// Starts [`all_to_all_uneven`](Self::all_to_all_uneven).
    pub fn start_all_to_all_uneven<I, O>(
        &self,
        input: I,
        mut output: O,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        if let Some(operands) = Operands::pair(&input, &mut output) {
            return self.start_on_device(
                Request::AllToAll { counts: Some((send_counts, recv_counts)) },
                operands,
                (input, output),
            );
        }
        let send_counts = send_counts.to_vec();
        let recv_counts = recv_counts.to_vec();
        self.start(
            bytes(&input) + bytes(&output),
            (input, output),
            move |engine, (input, output)| {
                engine.all_to_all(
                    I::view(input),
                    output.view_mut(),
                    Some((&send_counts, &recv_counts)),
                )
            },
        )
    }

    /// Starts [`send`](Self::send).
    pub fn start_send<B: Buffer + Send + 'static>(&self, data: B, to: usize, tag: u64) -> Work<B> {
        match self.check_process() {
            Ok(()) => match Operands::read(&data) {
                Some(operands) => self.messages.send_from_device(operands, data, to, tag),
                None => self.messages.start_send(data, to, tag),
            },
            Err(_) => self.inherited(data),
        }
    }

    /// Starts [`recv`](Self::recv).
    pub fn start_recv<B: BufferMut + Send + 'static>(
        &self,
        data: B,
        from: usize,
        tag: u64,
    ) -> Work<(B, Received), B> {
        self.start_receiving(data, Some(from), tag)
    }

    /// Starts [`recv_any`](Self::recv_any).
    pub fn start_recv_any<B: BufferMut + Send + 'static>(
        &self,
        data: B,
        tag: u64,
    ) -> Work<(B, Received), B> {
        self.start_receiving(data, None, tag)
    }

    fn start_receiving<B: BufferMut + Send + 'static>(
        &self,
        mut data: B,
        from: Option<usize>,
        tag: u64,
    ) -> Work<(B, Received), B> {
        match self.check_process() {
            Ok(()) => match Operands::one(&mut data) {
                Some(operands) => self.messages.recv_to_device(operands, data, from, tag),
                None => self.messages.start_recv(data, from, tag),
            },
            Err(_) => self.inherited(data),
        }
    }
}
