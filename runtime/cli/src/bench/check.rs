//! Checks the very calls that are then timed, in the same buffers.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rankwise_collectives::{Compression, ProcessGroup, ReduceOp};
use rankwise_devices::Number;

use super::args::Op;
use super::case::Case;
use super::pattern::Sample;

/// Fails on every rank if the result is wrong on any.
pub fn check<T: Sample>(case: &mut Case<'_, T>) -> Result<()> {
    if let Some((compression, _)) = case.compression {
        return compressed(case, compression);
    }
    let (rank, ranks) = (case.group.rank(), case.group.size());
    let part = case.full.len() / ranks;
    let term = |index| T::term(rank, ranks, index);
    let mine = |index| T::mark(rank, index);
    let no_buffer = |_| T::default();
    match case.op {
        Op::AllReduce => trial(case, (term, |i| T::total(ranks, i)), kept(no_buffer)),
        Op::Broadcast => [ranks - 1, 0].into_iter().try_for_each(|root| {
            case.root = root;
            copied(case, root, rank == root)
        }),
        Op::AllGather => trial(case, written(|i| T::mark(i / part, i % part)), kept(mine)),
        Op::ReduceScatter => trial(case, kept(term), written(|i| T::total(ranks, rank * part + i))),
        Op::AllToAll => {
            trial(case, written(|i| T::mark(i / part, rank * part + i % part)), kept(mine))
        }
        Op::PingPong => copied(case, 0, rank != 1),
        Op::Barrier => barrier(case.group),
        Op::Nothing => Ok(()),
    }
}

/// Holds a compressed mean of values from -1 to 1 to the bound of its error.
fn compressed<T: Sample>(case: &mut Case<'_, T>, compression: Compression) -> Result<()> {
    let (group, value) = (case.group, |element: &T| element.to_number().to_f64());
    for (index, element) in case.full.iter_mut().enumerate() {
        let fraction = f64::from(i32::mark(group.rank(), index)) / f64::from(i32::MAX);
        *element = T::from_number(Number::Float(fraction));
    }
    let mut exact = Vec::from_iter(case.full.iter().map(|it| value(it) as f32));
    group.all_reduce(&mut exact, ReduceOp::Avg)?;
    case.repeat(1)?;

    let (result, exact, roundings) = match case.op {
        Op::AllReduce => (&case.full, &exact[..], 2),
        _ => (&case.other, &exact[group.shard(exact.len())], 1),
    };
    let of_dtype = 1e-6 + 0.5f64.powi(T::DTYPE.digits() as i32);
    let bound = (1.0 + f64::from(compression.rounding_error())).powi(roundings) - 1.0 + of_dtype;
    let errors =
        result.iter().zip(exact).map(|(got, &exact)| (value(got) - f64::from(exact)).abs());
    let wrong = errors.enumerate().find(|&(_, error)| error.is_nan() || error > bound);
    agree(
        group,
        wrong.map(|(index, error)| {
            format!("element {index} is off by {error:.2e}, and the bound is {bound:.2e}")
        }),
    )?;

    if case.op == Op::AllReduce {
        let mut first = result.to_vec();
        group.broadcast(&mut first, 0)?;
        agree(group, mistake(result, |index| first[index]))?;
    }
    Ok(())
}

/// An input: the same before and after.
fn kept<F: Copy>(value: F) -> (F, F) {
    (value, value)
}

/// An output, with no element right beforehand.
fn written<T: Sample, F: Fn(usize) -> T + Copy>(value: F) -> (impl Fn(usize) -> T, F) {
    (move |index| value(index).other(), value)
}

/// Checks an operation that leaves every rank with the data of `source`.
fn copied<T: Sample>(case: &mut Case<'_, T>, source: usize, has_it: bool) -> Result<()> {
    let (data, no_buffer) = (|index| T::mark(source, index), kept(|_| T::default()));
    if has_it { trial(case, kept(data), no_buffer) } else { trial(case, written(data), no_buffer) }
}

/// Makes one call. Each buffer is given by its elements before the call and after it.
fn trial<T: Sample>(
    case: &mut Case<'_, T>,
    full: (impl Fn(usize) -> T, impl Fn(usize) -> T),
    other: (impl Fn(usize) -> T, impl Fn(usize) -> T),
) -> Result<()> {
    case.full.iter_mut().enumerate().for_each(|(index, element)| *element = full.0(index));
    case.other.iter_mut().enumerate().for_each(|(index, element)| *element = other.0(index));
    case.upload()?;
    case.repeat(1)?;
    case.download()?;
    agree(case.group, mistake(&case.full, full.1).or_else(|| mistake(&case.other, other.1)))
}

fn mistake<T: Sample>(buffer: &[T], expected: impl Fn(usize) -> T) -> Option<String> {
    let mut wrong = (0..buffer.len()).filter(|&index| buffer[index] != expected(index));
    let first = wrong.next()?;
    Some(format!(
        "{} of {} elements are wrong; number {first} is {:?} but should be {:?}",
        1 + wrong.count(),
        buffer.len(),
        buffer[first],
        expected(first)
    ))
}

/// One rank comes late, and nobody may pass before it.
fn barrier(group: &ProcessGroup) -> Result<()> {
    const DELAY: Duration = Duration::from_millis(20);
    let start = Instant::now();
    // The late rank can't have this sum before every rank has started its clock.
    group.all_reduce(&mut [0u8], ReduceOp::Sum)?;
    if group.rank() == group.size() - 1 {
        std::thread::sleep(DELAY);
    }
    group.barrier()?;
    // Half, since the clocks of different hosts don't run at quite the same rate.
    let is_early = start.elapsed() < DELAY / 2;
    agree(group, is_early.then(|| "it left the barrier before the last rank came".into()))
}

fn agree(group: &ProcessGroup, mistake: Option<String>) -> Result<()> {
    let mut first = [if mistake.is_some() { group.rank() as u64 } else { u64::MAX }];
    group.all_reduce(&mut first, ReduceOp::Min)?;
    if let Some(mistake) = mistake {
        bail!("the check failed on rank {}: {mistake}", group.rank());
    }
    ensure!(first[0] == u64::MAX, "the check failed on rank {}", first[0]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_counted_and_shown() {
        assert_eq!(mistake(&[0u8, 1, 2], |index| index as u8), None);
        assert_eq!(
            mistake(&[0.0, f32::NAN, 2.0, 9.0], |index| index as f32).unwrap(),
            "2 of 4 elements are wrong; number 1 is NaN but should be 1.0"
        );
    }
}
