//! One random operation, performed and checked.

use fastrand::Rng;
use rankwise_collectives::{
    Compression, Error, Piece, ProcessGroup, ReduceOp, SharedBuffer, UpdateError,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    Barrier,
    /// An all-reduce whose owners subtract the result from weights that start at -1.
    Update,
    /// Each rank sends to the next.
    Ring,
}

use Kind::*;

const KINDS: [Kind; 14] = [
    AllReduce,
    AllReduce,
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    Barrier,
    Update,
    Update,
    Ring,
];

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: Kind,
    /// Elements in a rank's part.
    pub len: usize,
    pub root: usize,
    pub op: ReduceOp,
    /// Makes the data of each step different, so that data from another call cannot pass.
    pub salt: u32,
    pub asynchronous: bool,
    /// For an all-reduce, reduce-scatter or update that sums, which then blocks.
    pub compression: Option<Compression>,
    /// Whether the first element is a NaN.
    pub poisoned: bool,
}

impl Step {
    /// A step for a group of `size`, whose parts have up to `2^bits` elements.
    pub fn random(random: &mut Rng, size: usize, bits: u32) -> Self {
        let longest = 1 << random.u32(..=bits);
        Self {
            kind: KINDS[random.usize(..KINDS.len())],
            len: random.usize(..=longest),
            root: random.usize(..size),
            op: if random.bool() { ReduceOp::Sum } else { ReduceOp::Max },
            salt: random.u32(..),
            compression: Compression::ALL.get(random.usize(..6)).copied(),
            asynchronous: false,
            poisoned: false,
        }
    }

    pub fn reduces(&self) -> bool {
        matches!(self.kind, AllReduce | Reduce | ReduceScatter | Update)
    }

    pub fn has_root(&self) -> bool {
        matches!(self.kind, Reduce | Broadcast | Gather | Scatter)
    }

    fn compression(&self) -> Option<Compression> {
        let can = matches!(self.kind, AllReduce | ReduceScatter | Update);
        self.compression.filter(|_| can && self.op == ReduceOp::Sum)
    }

    /// A small whole number, so that sums are exact in any order.
    fn value(&self, rank: usize, index: usize) -> f32 {
        let mixed = self.salt.wrapping_add((index * 31 + rank * 7919) as u32);
        (mixed.wrapping_mul(0x9e37_79b9) >> 20) as f32
    }

    fn expected(&self, rank: usize, size: usize, index: usize) -> f32 {
        let Self { len, root, .. } = *self;
        let reduced = |index| {
            let values = (0..size).map(|rank| self.value(rank, index));
            if self.op == ReduceOp::Sum { values.sum() } else { values.fold(0.0, f32::max) }
        };
        match self.kind {
            Reduce if rank != root => self.value(rank, index),
            Gather if rank != root => -1.0,
            AllReduce | Reduce | Barrier => reduced(index),
            Update => -1.0 - reduced(index),
            ReduceScatter => reduced(rank * len + index),
            Broadcast => self.value(root, index),
            Gather | AllGather => self.value(index / len, index % len),
            Scatter => self.value(root, rank * len + index),
            AllToAll => self.value(index / len, rank * len + index % len),
            Ring => self.value((rank + size - 1) % size, index),
        }
    }

    /// Panics if the call succeeds with a wrong result. Uses `shared` if the data fits.
    pub fn perform(
        &self,
        group: &ProcessGroup,
        shared: Option<&mut SharedBuffer<f32>>,
    ) -> Result<(), Error> {
        let (rank, size, len) = (group.rank(), group.size(), self.len);
        let (input_len, output_len) = match self.kind {
            AllReduce | Reduce | Broadcast | Update | Ring => (len, len),
            ReduceScatter | Scatter => (len * size, len),
            Gather | AllGather => (len, len * size),
            AllToAll => (len * size, len * size),
            Barrier => (0, 0),
        };
        let mut input: Vec<f32> = (0..input_len).map(|index| self.value(rank, index)).collect();
        if self.poisoned {
            input[0] = f32::NAN;
        }
        let output = vec![-1.0; output_len];
        let output = match shared.filter(|shared| shared.len() >= input_len) {
            _ if self.asynchronous && self.compression().is_none() => {
                self.start(group, input, output)?
            }
            // The weights are shared too, so that peers write them.
            Some(shared) if self.kind == Update && shared.len() >= 2 * len => {
                let (gradients, weights) = shared[..2 * len].split_at_mut(len);
                gradients.copy_from_slice(&input);
                weights.copy_from_slice(&output);
                self.update(group, gradients, weights)?;
                weights.to_vec()
            }
            Some(shared) => {
                shared[..input_len].copy_from_slice(&input);
                self.block(group, &mut shared[..input_len], output)?
            }
            None => self.block(group, &mut input, output)?,
        };
        assert_eq!(output.len(), output_len);
        let tolerance =
            self.compression().map_or(0.0, |it| 2.1 * it.rounding_error() * 4096.0 * size as f32);
        for (index, &value) in output.iter().enumerate() {
            let expected = self.expected(rank, size, index);
            assert!(
                (value - expected).abs() <= tolerance,
                "element {index} of {self:?} is {value}, not {expected}"
            );
        }
        Ok(())
    }

    fn update(
        &self,
        group: &ProcessGroup,
        gradients: &[f32],
        weights: &mut [f32],
    ) -> Result<(), Error> {
        match self.compression() {
            Some(form) => group
                .all_reduce_update_compressed(gradients, weights, self.op, form, None, subtract),
            None => group.all_reduce_update(gradients, weights, self.op, subtract),
        }
    }

    fn block(
        &self,
        group: &ProcessGroup,
        input: &mut [f32],
        mut output: Vec<f32>,
    ) -> Result<Vec<f32>, Error> {
        let Self { root, op, .. } = *self;
        match (self.kind, self.compression()) {
            (AllReduce, Some(form)) => {
                return group.all_reduce_compressed(input, op, form, None).map(|()| input.to_vec());
            }
            (ReduceScatter, Some(form)) => {
                return group
                    .reduce_scatter_compressed(input, &mut output, op, form, None)
                    .map(|()| output);
            }
            _ => {}
        }
        match self.kind {
            AllReduce => return group.all_reduce(input, op).map(|()| input.to_vec()),
            Reduce => return group.reduce(input, op, root).map(|()| input.to_vec()),
            Broadcast => return group.broadcast(input, root).map(|()| input.to_vec()),
            ReduceScatter => group.reduce_scatter(input, &mut output, op)?,
            Gather => group.gather(input, &mut output, root)?,
            Scatter => group.scatter(input, &mut output, root)?,
            AllGather => group.all_gather(input, &mut output)?,
            AllToAll => group.all_to_all(input, &mut output)?,
            Barrier => group.barrier()?,
            Update => self.update(group, input, &mut output)?,
            Ring => {
                let (next, previous) = neighbours(group);
                let posted = group.start_recv(output, previous, 0);
                group.send(input, next, 0)?;
                output = posted.wait()?.0;
            }
        }
        Ok(output)
    }

    fn start(
        &self,
        group: &ProcessGroup,
        input: Vec<f32>,
        mut output: Vec<f32>,
    ) -> Result<Vec<f32>, Error> {
        let Self { root, op, .. } = *self;
        Ok(match self.kind {
            AllReduce => group.start_all_reduce(input, op).wait()?,
            Reduce => group.start_reduce(input, op, root).wait()?,
            Broadcast => group.start_broadcast(input, root).wait()?,
            ReduceScatter => group.start_reduce_scatter(input, output, op).wait()?.1,
            Gather => group.start_gather(input, output, root).wait()?.1,
            Scatter => group.start_scatter(input, output, root).wait()?.1,
            AllGather => group.start_all_gather(input, output).wait()?.1,
            AllToAll => {
                // Unlike `wait`, this leaves the operation to the progress thread.
                let work = group.start_all_to_all(input, output);
                work.wait_timeout(std::time::Duration::MAX).unwrap()?.1
            }
            Barrier => group.start_barrier().wait().map(|()| output)?,
            Update => {
                let update = |(): &mut (), piece: Piece<'_, f32, f32>| subtract(piece);
                group.start_all_reduce_update(input, output, (), op, update).wait()?.1
            }
            Ring => {
                let (next, previous) = neighbours(group);
                let sending = group.start_send(input, next, 0);
                group.recv(&mut output, previous, 0)?;
                sending.wait().map(|_| output)?
            }
        })
    }
}

fn subtract(piece: Piece<'_, f32, f32>) -> Result<(), UpdateError> {
    let (gradients, weights) = piece.into_slices();
    weights.iter_mut().zip(gradients).for_each(|(weight, gradient)| *weight -= gradient);
    Ok(())
}

fn neighbours(group: &ProcessGroup) -> (usize, usize) {
    let (rank, size) = (group.rank(), group.size());
    ((rank + 1) % size, (rank + size - 1) % size)
}
