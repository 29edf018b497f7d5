//! The collectives that only move data.

use rankwise_devices::{Buffer, BufferMut};

use super::ProcessGroup;
use crate::kind::Kind::{AllGather, AllToAll, Broadcast, Gather, Scatter};
use crate::operation::{Operation, list, lists, one, pair};
use crate::{Error, Work};

/// Moving data.
impl ProcessGroup {
    /// Copies the root's `data` to every other rank's.
    #[track_caller]
    pub fn broadcast<B: BufferMut + ?Sized>(
        &self,
        mut data: &mut B,
        root: usize,
    ) -> Result<(), Error> {
        self.run(Operation::new(Broadcast).rooted(root), one(&mut data))
    }

    /// Starts [`broadcast`](Self::broadcast).
    #[track_caller]
    pub fn start_broadcast<B: BufferMut + Send + 'static>(&self, data: B, root: usize) -> Work<B> {
        self.start(Operation::new(Broadcast).rooted(root), data, one)
    }

    /// [`broadcast`](Self::broadcast) of each tensor.
    #[track_caller]
    pub fn broadcast_coalesced<B: BufferMut>(
        &self,
        mut tensors: &mut [B],
        root: usize,
    ) -> Result<(), Error> {
        self.run(Operation::new(Broadcast).rooted(root), list(&mut tensors))
    }

    /// Starts [`broadcast_coalesced`](Self::broadcast_coalesced).
    #[track_caller]
    pub fn start_broadcast_coalesced<B: BufferMut + Send + 'static>(
        &self,
        tensors: Vec<B>,
        root: usize,
    ) -> Work<Vec<B>> {
        self.start(Operation::new(Broadcast).rooted(root), tensors, list)
    }

    /// Fills every rank's `output` with all ranks' `input`, one part each.
    #[track_caller]
    pub fn all_gather<I, O>(&self, input: &I, output: &mut O) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(Operation::new(AllGather), pair(&mut (input, output)))
    }

    /// Starts [`all_gather`](Self::all_gather).
    #[track_caller]
    pub fn start_all_gather<I, O>(&self, input: I, output: O) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(AllGather), (input, output), pair)
    }

    /// [`all_gather`](Self::all_gather) where rank `r` gives `counts[r]` elements.
    #[track_caller]
    pub fn all_gather_uneven<I, O>(
        &self,
        input: &I,
        output: &mut O,
        counts: &[usize],
    ) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(Operation::new(AllGather).uneven(counts), pair(&mut (input, output)))
    }

    /// Starts [`all_gather_uneven`](Self::all_gather_uneven).
    #[track_caller]
    pub fn start_all_gather_uneven<I, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(AllGather).uneven(counts), (input, output), pair)
    }

    /// [`all_gather`](Self::all_gather) where each rank's part is in `data` already.
    #[track_caller]
    pub fn all_gather_in_place<B: BufferMut + ?Sized>(
        &self,
        mut data: &mut B,
    ) -> Result<(), Error> {
        self.run(Operation::new(AllGather), one(&mut data))
    }

    /// Starts [`all_gather_in_place`](Self::all_gather_in_place).
    #[track_caller]
    pub fn start_all_gather_in_place<B: BufferMut + Send + 'static>(&self, data: B) -> Work<B> {
        self.start(Operation::new(AllGather), data, one)
    }

    /// [`all_gather`](Self::all_gather) of each input into its output.
    #[track_caller]
    pub fn all_gather_coalesced<I, O>(&self, inputs: &[I], outputs: &mut [O]) -> Result<(), Error>
    where
        I: Buffer,
        O: BufferMut<Element = I::Element>,
    {
        self.run(Operation::new(AllGather), lists(&mut (inputs, outputs)))
    }

    /// Starts [`all_gather_coalesced`](Self::all_gather_coalesced).
    #[track_caller]
    pub fn start_all_gather_coalesced<I, O>(
        &self,
        inputs: Vec<I>,
        outputs: Vec<O>,
    ) -> Work<(Vec<I>, Vec<O>)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(AllGather), (inputs, outputs), lists)
    }

    /// Fills the root's `output` with all ranks' `input`. On other ranks it is ignored, and may be
    /// empty.
    #[track_caller]
    pub fn gather<I, O>(&self, input: &I, output: &mut O, root: usize) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(Operation::new(Gather).rooted(root), pair(&mut (input, output)))
    }

    /// Starts [`gather`](Self::gather).
    #[track_caller]
    pub fn start_gather<I, O>(&self, input: I, output: O, root: usize) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(Gather).rooted(root), (input, output), pair)
    }

    /// [`gather`](Self::gather) where rank `r` gives `counts[r]` elements.
    #[track_caller]
    pub fn gather_uneven<I, O>(
        &self,
        input: &I,
        output: &mut O,
        counts: &[usize],
        root: usize,
    ) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(Operation::new(Gather).uneven(counts).rooted(root), pair(&mut (input, output)))
    }

    /// Starts [`gather_uneven`](Self::gather_uneven).
    #[track_caller]
    pub fn start_gather_uneven<I, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        root: usize,
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(Gather).uneven(counts).rooted(root), (input, output), pair)
    }

    /// Fills each rank's `output` with its part of the root's `input`. On other ranks that is
    /// ignored, and may be empty.
    #[track_caller]
    pub fn scatter<I, O>(&self, input: &I, output: &mut O, root: usize) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(Operation::new(Scatter).rooted(root), pair(&mut (input, output)))
    }

    /// Starts [`scatter`](Self::scatter).
    #[track_caller]
    pub fn start_scatter<I, O>(&self, input: I, output: O, root: usize) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(Scatter).rooted(root), (input, output), pair)
    }

    /// [`scatter`](Self::scatter) where rank `r` gets `counts[r]` elements.
    #[track_caller]
    pub fn scatter_uneven<I, O>(
        &self,
        input: &I,
        output: &mut O,
        counts: &[usize],
        root: usize,
    ) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(Operation::new(Scatter).uneven(counts).rooted(root), pair(&mut (input, output)))
    }

    /// Starts [`scatter_uneven`](Self::scatter_uneven).
    #[track_caller]
    pub fn start_scatter_uneven<I, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        root: usize,
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(Scatter).uneven(counts).rooted(root), (input, output), pair)
    }

    /// Sends part `r` of `input` to rank `r`, and fills part `r` of `output` from rank `r`.
    #[track_caller]
    pub fn all_to_all<I, O>(&self, input: &I, output: &mut O) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(Operation::new(AllToAll), pair(&mut (input, output)))
    }

    /// Starts [`all_to_all`](Self::all_to_all).
    #[track_caller]
    pub fn start_all_to_all<I, O>(&self, input: I, output: O) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(Operation::new(AllToAll), (input, output), pair)
    }

    /// [`all_to_all`](Self::all_to_all) with this rank's own counts for each peer. What a rank
    /// sends to another must be what that one expects.
    #[track_caller]
    pub fn all_to_all_uneven<I, O>(
        &self,
        input: &I,
        output: &mut O,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<(), Error>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        self.run(
            Operation::new(AllToAll).uneven(send_counts).receiving(recv_counts),
            pair(&mut (input, output)),
        )
    }

    /// Starts [`all_to_all_uneven`](Self::all_to_all_uneven).
    #[track_caller]
    pub fn start_all_to_all_uneven<I, O>(
        &self,
        input: I,
        output: O,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Work<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        self.start(
            Operation::new(AllToAll).uneven(send_counts).receiving(recv_counts),
            (input, output),
            pair,
        )
    }
}
