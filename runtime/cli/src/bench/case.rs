//! The calls that are timed.

use std::hint::black_box;
use std::{array, mem};

use anyhow::Result;
use rankwise_collectives::{BufferMut, Compression, Error, ProcessGroup, ReduceOp};
use rankwise_devices::{Device, Tensor, TensorMut, View};

use super::args::{Args, Op};
use super::buffer::Storage;
use super::pattern::Sample;

const CACHE_LINE_BYTES: usize = 64;

/// One operation at one size, with its buffers.
pub struct Case<'a, T: Sample> {
    pub group: &'a ProcessGroup,
    pub op: Op,
    /// The largest buffer: the output, except in a reduce-scatter.
    pub full: Storage<T>,
    /// The second buffer, where the operation has one.
    pub other: Storage<T>,
    /// Of the next broadcast. It rotates, so that calls cannot pile up behind one rank.
    pub root: usize,
    /// With its residual.
    pub compression: Option<(Compression, Vec<f32>)>,
    asynchronous: bool,
    gpu: Option<&'a Device>,
    /// With a GPU, the calls work on these copies of `other` and `full`.
    on_gpu: Vec<Tensor>,
}

impl<'a, T: Sample> Case<'a, T> {
    pub fn new(
        group: &'a ProcessGroup,
        args: &Args,
        gpu: Option<&'a Device>,
        bytes: usize,
    ) -> Result<Self> {
        let count = bytes / size_of::<T>();
        let part = count / group.size();
        let (full, other) = match args.op {
            Op::AllReduce | Op::Broadcast | Op::PingPong | Op::Nothing => (count, 0),
            Op::AllGather | Op::ReduceScatter => (part * group.size(), part),
            Op::AllToAll => (part * group.size(), part * group.size()),
            Op::Barrier => (0, 0),
        };
        let allocate = |len| Storage::new(group, len, args.shared_buffers);
        let (full, other) = (allocate(full)?, allocate(other)?);
        let compression = args.compress.map(|form| (form, vec![0.0; full.len()]));
        Ok(Self {
            group,
            compression,
            op: args.op,
            full,
            other,
            root: 0,
            asynchronous: args.asynchronous,
            gpu,
            on_gpu: Vec::new(),
        })
    }

    pub fn fill_for_timing(&mut self) -> Result<()> {
        let rank = self.group.rank();
        for buffer in [&mut self.full, &mut self.other] {
            for (index, element) in buffer.iter_mut().enumerate() {
                *element = T::from_low_bits(1 + ((index + rank) % 7) as u64);
            }
        }
        self.upload()
    }

    /// Copies the buffers to the GPU, if there is one.
    pub fn upload(&mut self) -> Result<()> {
        let Some(gpu) = self.gpu else { return Ok(()) };
        self.on_gpu.clear();
        for buffer in [&self.other, &self.full] {
            self.on_gpu.push(Tensor::from_slice(gpu, buffer, &[buffer.len()])?);
        }
        Ok(gpu.stream().synchronize()?)
    }

    /// Copies them back.
    pub fn download(&mut self) -> Result<()> {
        for (buffer, tensor) in [&mut self.other, &mut self.full].into_iter().zip(&self.on_gpu) {
            TensorMut::from_slice(buffer, tensor.shape())?.copy_from(tensor.as_ref())?;
        }
        Ok(())
    }

    /// Makes `calls` calls, and does nothing else. On a GPU each has ended there when it returns.
    pub fn repeat(&mut self, calls: usize) -> Result<(), Error> {
        let Self { group, op, ref mut root, .. } = *self;
        if let Some((form, residual)) = &mut self.compression {
            let (full, other) = (&mut *self.full, &mut *self.other);
            // Sums of sums would soon be infinite, which takes longer to encode.
            return (0..calls).try_for_each(|_| match op {
                Op::AllReduce => {
                    group.all_reduce_compressed(full, ReduceOp::Avg, *form, Some(residual))
                }
                _ => group.reduce_scatter_compressed(
                    full,
                    other,
                    ReduceOp::Avg,
                    *form,
                    Some(residual),
                ),
            });
        }
        match (self.asynchronous, &mut self.full, &mut self.on_gpu[..]) {
            (true, _, [_, _]) => {
                let full = self.on_gpu.remove(1);
                self.on_gpu.push(start_and_wait(group, full, calls)?);
                Ok(())
            }
            (true, Storage::Heap(full), _) => {
                *full = start_and_wait(group, mem::take(full), calls)?;
                Ok(())
            }
            (_, _, [other, full]) => op.repeat(group, [full, other], root, calls),
            (_, full, _) => op.repeat::<[T]>(group, [full, &mut self.other], root, calls),
        }
    }

    /// The same as a program would: it writes each call's input first, and then reads its output.
    pub fn repeat_fresh(&mut self, calls: usize) -> Result<(), Error> {
        let values: [T; 7] = array::from_fn(|value| T::from_low_bits(value as u64));
        for value in values.into_iter().cycle().take(calls) {
            self.input().fill(value);
            self.repeat(1)?;
            read_each_cache_line(self.output());
        }
        Ok(())
    }

    /// What this rank gives to the next call.
    fn input(&mut self) -> &mut [T] {
        match self.op {
            Op::AllGather | Op::AllToAll => &mut self.other,
            Op::Broadcast if self.group.rank() != self.root => &mut [],
            Op::PingPong if self.group.rank() != 0 => &mut [],
            _ => &mut self.full,
        }
    }

    fn output(&self) -> &[T] {
        match self.op {
            Op::ReduceScatter => &self.other,
            Op::PingPong if self.group.rank() > 1 => &[],
            _ => &self.full,
        }
    }
}

fn read_each_cache_line<T: Sample>(buffer: &[T]) {
    let bytes = View::from(buffer).bytes().iter().step_by(CACHE_LINE_BYTES);
    black_box(bytes.fold(0, |bits, byte| bits ^ byte));
}

fn start_and_wait<B: BufferMut + Send + 'static>(
    group: &ProcessGroup,
    buffer: B,
    calls: usize,
) -> Result<B, Error> {
    (0..calls).try_fold(buffer, |it, _| Ok(group.start_all_reduce(it, ReduceOp::Sum).wait()?))
}

impl Op {
    fn repeat<B: BufferMut + ?Sized>(
        self,
        group: &ProcessGroup,
        [full, other]: [&mut B; 2],
        root: &mut usize,
        calls: usize,
    ) -> Result<(), Error> {
        let (size, mut calls) = (group.size(), 0..calls);
        match self {
            Op::AllReduce => calls.try_for_each(|_| group.all_reduce(full, ReduceOp::Sum)),
            Op::Broadcast => calls.try_for_each(|_| {
                let next = (*root + 1) % size;
                group.broadcast(full, mem::replace(root, next))
            }),
            Op::AllGather => calls.try_for_each(|_| group.all_gather(other, full)),
            Op::ReduceScatter => {
                calls.try_for_each(|_| group.reduce_scatter(full, other, ReduceOp::Sum))
            }
            Op::AllToAll => calls.try_for_each(|_| group.all_to_all(other, full)),
            Op::Barrier => calls.try_for_each(|_| group.barrier()),
            Op::PingPong => round_trips(group, [0, 1], full, calls.len()),
            Op::Nothing => Ok(()),
        }
    }
}

/// Passes `buffer` from the first of `pair` to the second and back. Other ranks return at once.
pub fn round_trips<B: BufferMut + ?Sized>(
    group: &ProcessGroup,
    [first, second]: [usize; 2],
    buffer: &mut B,
    trips: usize,
) -> Result<(), Error> {
    if group.rank() == first {
        for _ in 0..trips {
            group.send(buffer, second, 0)?;
            group.recv(buffer, second, 0)?;
        }
    } else if group.rank() == second {
        for _ in 0..trips {
            group.recv(buffer, first, 0)?;
            group.send(buffer, first, 0)?;
        }
    }
    Ok(())
}
