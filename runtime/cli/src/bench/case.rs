//! The operations, and the calls that are timed.

use std::{fmt, mem};

use anyhow::Result;
use clap::ValueEnum;
use rankwise_collectives::{Error, ProcessGroup, ReduceOp};

use super::Args;
use super::buffer::Storage;
use super::pattern::Sample;
use crate::status::Usage;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Op {
    /// Sum, in place.
    #[value(name = "allreduce", aliases = ["all_reduce", "all-reduce"])]
    AllReduce,
    /// From each rank in turn.
    Broadcast,
    #[value(name = "allgather", aliases = ["all_gather", "all-gather"])]
    AllGather,
    /// Sum.
    #[value(name = "reduce_scatter", aliases = ["reducescatter", "reduce-scatter"])]
    ReduceScatter,
    #[value(name = "alltoall", aliases = ["all_to_all", "all-to-all"])]
    AllToAll,
    /// Ignores the size.
    Barrier,
    /// A round trip between ranks 0 and 1.
    #[value(name = "pingpong")]
    PingPong,
}

impl Op {
    pub fn check_ranks(self, ranks: usize) -> Result<(), Usage> {
        if self == Self::PingPong && ranks < 2 {
            return Err(Usage("pingpong needs at least 2 ranks; add -n 2".into()));
        }
        Ok(())
    }

    /// Bus bandwidth over algorithm bandwidth: how often the data must cross a rank's link.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => others,
            Self::Broadcast | Self::Barrier => 1.0,
            Self::PingPong => 2.0,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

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
    asynchronous: bool,
}

impl<'a, T: Sample> Case<'a, T> {
    pub fn new(group: &'a ProcessGroup, args: &Args, bytes: usize) -> Result<Self> {
        let count = bytes / size_of::<T>();
        let part = count / group.size();
        let (full, other) = match args.op {
            Op::AllReduce | Op::Broadcast | Op::PingPong => (count, 0),
            Op::AllGather | Op::ReduceScatter => (part * group.size(), part),
            Op::AllToAll => (part * group.size(), part * group.size()),
            Op::Barrier => (0, 0),
        };
        let allocate = |len| Storage::new(group, len, args.shared_buffers);
        let (full, other) = (allocate(full)?, allocate(other)?);
        Ok(Self { group, op: args.op, full, other, root: 0, asynchronous: args.asynchronous })
    }

    pub fn fill_for_timing(&mut self) {
        let rank = self.group.rank();
        for buffer in [&mut self.full, &mut self.other] {
            for (index, element) in buffer.iter_mut().enumerate() {
                *element = T::from_number(1 + ((index + rank) % 7) as u64);
            }
        }
    }

    /// Makes `calls` calls, and does nothing else.
    pub fn repeat(&mut self, calls: usize) -> Result<(), Error> {
        let (group, mut calls) = (self.group, 0..calls);
        if let (true, Storage::Heap(owned)) = (self.asynchronous, &mut self.full) {
            return calls.try_for_each(|_| {
                *owned = group.start_all_reduce(mem::take(owned), ReduceOp::Sum).wait()?;
                Ok(())
            });
        }
        let (full, other, size) = (&mut *self.full, &mut *self.other, group.size());
        match self.op {
            Op::AllReduce => calls.try_for_each(|_| group.all_reduce(full, ReduceOp::Sum)),
            Op::Broadcast => calls.try_for_each(|_| {
                let next = (self.root + 1) % size;
                group.broadcast(full, mem::replace(&mut self.root, next))
            }),
            Op::AllGather => calls.try_for_each(|_| group.all_gather(other, full)),
            Op::ReduceScatter => {
                calls.try_for_each(|_| group.reduce_scatter(full, other, ReduceOp::Sum))
            }
            Op::AllToAll => calls.try_for_each(|_| group.all_to_all(other, full)),
            Op::Barrier => calls.try_for_each(|_| group.barrier()),
            Op::PingPong => round_trips(group, [0, 1], full, calls.len()),
        }
    }
}

/// Passes `buffer` from the first of `pair` to the second and back. Other ranks return at once.
pub fn round_trips<T: Sample>(
    group: &ProcessGroup,
    [first, second]: [usize; 2],
    buffer: &mut [T],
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
