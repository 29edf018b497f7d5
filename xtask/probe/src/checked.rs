//! Operations on known data, which fail unless every element comes out right.
//!
//! `len` is that of the largest buffer, and parts round down. The root is the last rank.

use anyhow::{Result, bail};
use rankwise_collectives::{Compression, ProcessGroup, ReduceOp, bf16, f16};

pub type Operation = fn(&ProcessGroup, usize) -> Result<()>;

pub const ALL: [(&str, Operation); 14] = [
    ("all_reduce", all_reduce),
    ("all_reduce_shared", all_reduce_shared),
    ("all_reduce_bf16", all_reduce_bf16),
    ("reduce_scatter_f16", reduce_scatter_f16),
    ("all_reduce_update", all_reduce_update),
    ("all_reduce_int8", all_reduce_int8),
    ("broadcast", broadcast),
    ("reduce", reduce),
    ("all_gather", all_gather),
    ("reduce_scatter", reduce_scatter),
    ("all_to_all", all_to_all),
    ("gather", gather),
    ("scatter", scatter),
    ("send", pass_on),
];

/// A prime, so that no misplaced piece looks right. Sums over 256 ranks stay exact in an f32.
const PERIOD: usize = 251;

/// What a rank contributes. World ranks tell one subgroup's data from another's.
fn value(group: &ProcessGroup, rank: usize, index: usize) -> f32 {
    ((group.world_ranks()[rank] + 1) * (index % PERIOD + 1)) as f32
}

fn sum(group: &ProcessGroup) -> impl Fn(usize) -> f32 {
    let weight: usize = group.world_ranks().iter().map(|rank| rank + 1).sum();
    move |index| (weight * (index % PERIOD + 1)) as f32
}

fn own(group: &ProcessGroup, len: usize) -> Vec<f32> {
    (0..len).map(|index| value(group, group.rank(), index)).collect()
}

fn check(found: &[f32], expected: impl Fn(usize) -> f32) -> Result<()> {
    match (0..found.len()).find(|&index| found[index] != expected(index)) {
        Some(at) => bail!("element {at} of {} is {}, not {}", found.len(), found[at], expected(at)),
        None => Ok(()),
    }
}

/// The result and the residuals add up to the exact sum.
fn all_reduce_int8(group: &ProcessGroup, len: usize) -> Result<()> {
    if group.options().reproducible {
        // It rules compression out.
        return Ok(());
    }
    let (mut data, mut residual) = (own(group, len), vec![0.0; len]);
    group.all_reduce_compressed(
        &mut data,
        ReduceOp::Sum,
        Compression::Int8,
        Some(&mut residual),
    )?;
    let (sum, last) = (sum(group), len.saturating_sub(PERIOD));
    let bound = 2.1 * Compression::Int8.rounding_error() * sum(PERIOD - 1);
    check(
        &data,
        |index| if (data[index] - sum(index)).abs() <= bound { data[index] } else { sum(index) },
    )?;
    // Only a few, which add nothing to the traffic that is counted.
    group.all_reduce(&mut residual[last..], ReduceOp::Sum)?;
    let whole = Vec::from_iter((last..len).map(|index| (data[index] + residual[index]).round()));
    check(&whole, |index| sum(last + index))
}

fn all_reduce_update(group: &ProcessGroup, len: usize) -> Result<()> {
    let mut weights = vec![1.0f32; len];
    group.all_reduce_update(&own(group, len), &mut weights, ReduceOp::Sum, |piece| {
        let (gradients, weights) = piece.into_slices();
        weights.iter_mut().zip(gradients).for_each(|(weight, gradient)| *weight -= gradient);
        Ok(())
    })?;
    let sum = sum(group);
    check(&weights, |index| 1.0 - sum(index))
}

pub fn all_reduce(group: &ProcessGroup, len: usize) -> Result<()> {
    let mut data = own(group, len);
    group.all_reduce(&mut data, ReduceOp::Sum)?;
    check(&data, sum(group))
}

/// Each value fits a bf16, and few of the sums do.
fn all_reduce_bf16(group: &ProcessGroup, len: usize) -> Result<()> {
    let value = |rank: usize, index: usize| ((rank * 67 + index) % PERIOD) as f32;
    let mut data = Vec::from_iter((0..len).map(|at| bf16::from_f32(value(group.rank(), at))));
    group.all_reduce(&mut data, ReduceOp::Sum)?;
    let sum = |index| (0..group.size()).map(|rank| value(rank, index)).sum();
    check(&Vec::from_iter(data.into_iter().map(bf16::to_f32)), |at| bf16::from_f32(sum(at)).into())
}

/// The sum of any two of the large values overflows an f16, and any share of a small one vanishes.
fn reduce_scatter_f16(group: &ProcessGroup, len: usize) -> Result<()> {
    let value = |index: usize| [f16::MAX, f16::from_bits(1)][index % 2];
    let mut part = vec![f16::ZERO; len / group.size()];
    let input = Vec::from_iter((0..part.len()).map(value)).repeat(group.size());
    group.reduce_scatter(&input, &mut part, ReduceOp::Avg)?;
    check(&Vec::from_iter(part.into_iter().map(f16::to_f32)), |index| value(index).into())
}

fn all_reduce_shared(group: &ProcessGroup, len: usize) -> Result<()> {
    let mut data = group.shared_buffer::<f32>(len)?;
    data.copy_from_slice(&own(group, len));
    check(&group.start_all_reduce(data, ReduceOp::Sum).wait()?, sum(group))
}

fn broadcast(group: &ProcessGroup, len: usize) -> Result<()> {
    let (mut data, root) = (own(group, len), group.size() - 1);
    group.broadcast(&mut data, root)?;
    check(&data, |index| value(group, root, index))
}

fn reduce(group: &ProcessGroup, len: usize) -> Result<()> {
    let (mut data, root) = (own(group, len), group.size() - 1);
    group.reduce(&mut data, ReduceOp::Sum, root)?;
    if group.rank() == root {
        check(&data, sum(group))
    } else {
        check(&data, |index| value(group, group.rank(), index))
    }
}

fn all_gather(group: &ProcessGroup, len: usize) -> Result<()> {
    let part = len / group.size();
    let mut output = vec![0.0; part * group.size()];
    group.all_gather(&own(group, part), &mut output)?;
    check(&output, |index| value(group, index / part, index % part))
}

fn reduce_scatter(group: &ProcessGroup, len: usize) -> Result<()> {
    let (part, sum) = (len / group.size(), sum(group));
    let mut output = vec![0.0; part];
    group.reduce_scatter(&own(group, part * group.size()), &mut output, ReduceOp::Sum)?;
    check(&output, |index| sum(group.rank() * part + index))
}

fn all_to_all(group: &ProcessGroup, len: usize) -> Result<()> {
    let part = len / group.size();
    let mut output = vec![0.0; part * group.size()];
    group.all_to_all(&own(group, output.len()), &mut output)?;
    check(&output, |index| value(group, index / part, group.rank() * part + index % part))
}

fn gather(group: &ProcessGroup, len: usize) -> Result<()> {
    let (part, root) = (len / group.size(), group.size() - 1);
    let mut output = vec![0.0; if group.rank() == root { part * group.size() } else { 0 }];
    group.gather(&own(group, part), &mut output, root)?;
    check(&output, |index| value(group, index / part, index % part))
}

fn scatter(group: &ProcessGroup, len: usize) -> Result<()> {
    let (part, root) = (len / group.size(), group.size() - 1);
    let mut output = vec![0.0; part];
    group.scatter(&own(group, part * group.size()), &mut output, root)?;
    check(&output, |index| value(group, root, group.rank() * part + index))
}

fn pass_on(group: &ProcessGroup, len: usize) -> Result<()> {
    send_round(group, len, 1)
}

/// Each rank sends to the one `distance` after it.
pub fn send_round(group: &ProcessGroup, len: usize, distance: usize) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let (to, from) = ((rank + distance) % size, (rank + size - distance % size) % size);
    let sending = group.start_send(own(group, len), to, 7);
    let mut data = vec![0.0; len];
    group.recv(&mut data, from, 7)?;
    sending.wait()?;
    check(&data, |index| value(group, from, index))
}
