//! The collectives that reduce.

use rankwise_devices::{Buffer, BufferMut};

use super::ProcessGroup;
use crate::device::Operands;
use crate::kind::Kind::{AllReduce, Reduce, ReduceScatter};
use crate::operation::{Operation, list, lists, one, pair};
use crate::site::Caller;
use crate::{Error, ReduceOp, Work};

/// Reductions.
impl ProcessGroup {
    /// Replaces `data` by the reduction of all ranks', element by element. All get the same bits.
    #[track_caller]
    pub fn all_reduce<B: BufferMut + ?Sized>(
        &self,
        mut data: &mut B,
        op: ReduceOp,
    ) -> Result<(), Error> {
        self.run(Operation::new(AllReduce).reducing(op), one(&mut data))
    }

    /// Starts [`all_reduce`](Self::all_reduce).
    #[track_caller]
    pub fn start_all_reduce<B: BufferMut + Send + 'static>(
        &self,
        data: B,
        op: ReduceOp,
    ) -> Work<B> {
        self.start(Operation::new(AllReduce).reducing(op), data, one)
    }

    /// [`all_reduce`](Self::all_reduce) of each tensor.
    #[track_caller]
    pub fn all_reduce_coalesced<B: BufferMut>(
        &self,
        mut tensors: &mut [B],
        op: ReduceOp,
    ) -> Result<(), Error> {
        self.run(Operation::new(AllReduce).reducing(op), list(&mut tensors))
    }

    /// Starts [`all_reduce_coalesced`](Self::all_reduce_coalesced).
    #[track_caller]
    pub fn start_all_reduce_coalesced<B: BufferMut + Send + 'static>(
        &self,
        tensors: Vec<B>,
        op: ReduceOp,
    ) -> Work<Vec<B>> {
        self.start(Operation::new(AllReduce).reducing(op), tensors, list)
    }

    /// Multiplies `parts` by this rank's `factor`, and sums them over the ranks as if they lay back
    /// to back in one buffer. They are floats on the host.
    ///
    /// Peers may cut theirs at other places, or call [`all_reduce`](Self::all_reduce) with
    /// [`Sum`](ReduceOp::Sum) on one buffer. A group that doesn't share memory makes a temporary copy.
    #[track_caller]
    pub fn all_reduce_concatenated<B: BufferMut>(
        &self,
        mut parts: &mut [B],
        factor: f64,
    ) -> Result<(), Error> {
        if let Some(operands) = Operands::of(&mut list(&mut parts)) {
            return self.with_engine(|engine| Err(engine.refuse(operands.not_on_host())));
        }
        let _caller = Caller::here().enter();
        list(&mut parts)
            .with_views(|views| self.with_engine(|engine| engine.run_concatenated(views, factor)))
    }

    /// Replaces the root's `data` by the reduction of all ranks'. The others' stays as it is.
    #[track_caller]
    pub fn reduce<B: BufferMut + ?Sized>(
        &self,
        mut data: &mut B,
        op: ReduceOp,
        root: usize,
    ) -> Result<(), Error> {
        self.run(Operation::new(Reduce).reducing(op).rooted(root), one(&mut data))
    }

    /// Starts [`reduce`](Self::reduce).
    #[track_caller]
    pub fn start_reduce<B: BufferMut + Send + 'static>(
        &self,
        data: B,
        op: ReduceOp,
        root: usize,
    ) -> Work<B> {
        self.start(Operation::new(Reduce).reducing(op).rooted(root), data, one)
    }

    /// Fills each rank's `output` with its part of the reduction of all ranks' `input`.
    #[track_caller]
    pub fn reduce_scatter<I, O>(&self, input: &I, output: &mut O, op: ReduceOp) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(Operation::new(ReduceScatter).reducing(op), pair(&mut (input, output)))
    }

    /// Starts [`reduce_scatter`](Self::reduce_scatter).
    #[track_caller]
    pub fn start_reduce_scatter<I, O>(&self, input: I, output: O, op: ReduceOp) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(ReduceScatter).reducing(op), (input, output), pair)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) where rank `r` gets `counts[r]` elements.
    #[track_caller]
    pub fn reduce_scatter_uneven<I, O>(
        &self,
        input: &I,
        output: &mut O,
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(
            Operation::new(ReduceScatter).uneven(counts).reducing(op),
            pair(&mut (input, output)),
        )
    }

    /// Starts [`reduce_scatter_uneven`](Self::reduce_scatter_uneven).
    #[track_caller]
    pub fn start_reduce_scatter_uneven<I, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        op: ReduceOp,
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(ReduceScatter).uneven(counts).reducing(op), (input, output), pair)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) of each input into its output.
    #[track_caller]
    pub fn reduce_scatter_coalesced<I, O>(
        &self,
        inputs: &[I],
        outputs: &mut [O],
        op: ReduceOp,
    ) -> Result<(), Error>
    where
        I: Buffer,
        O: BufferMut<Element = I::Element>,
    {
        self.run(Operation::new(ReduceScatter).reducing(op), lists(&mut (inputs, outputs)))
    }

    /// Starts [`reduce_scatter_coalesced`](Self::reduce_scatter_coalesced).
    #[track_caller]
    pub fn start_reduce_scatter_coalesced<I, O>(
        &self,
        inputs: Vec<I>,
        outputs: Vec<O>,
        op: ReduceOp,
    ) -> Work<(Vec<I>, Vec<O>)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(ReduceScatter).reducing(op), (inputs, outputs), lists)
    }
}
