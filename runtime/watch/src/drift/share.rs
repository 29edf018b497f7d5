//! Which part of a tensor is hashed at which step.

use std::fmt;
use std::ops::Range;

use rankwise_devices::{Error, TensorRef};
use xxhash_rust::xxh3::Xxh3Default;

use crate::numbers::for_each_piece;

/// Steps between two comparisons. Each of the first so many has one too.
const PERIOD: u64 = 4;
/// So every element is compared once in 64 steps.
const SHARES: usize = 16;
/// A tensor with no more elements is always compared whole.
const SMALL: usize = 4096;
const PIECE_BYTES: usize = 4 << 20;

pub(super) fn is_due(step: u64) -> bool {
    step < PERIOD || step.is_multiple_of(PERIOD)
}

/// Whether to hash all of a tensor that has never changed, to see if it has now.
pub(super) fn looks_at_frozen(step: u64) -> bool {
    step.is_power_of_two() || step.is_multiple_of(PERIOD * SHARES as u64)
}

/// A range along one axis. It depends on the shape alone, as ranks may differ in strides.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Share(Option<(usize, Range<usize>)>);

impl Share {
    pub const WHOLE: Self = Self(None);

    /// The first step has all, since that is when a missing broadcast shows.
    pub fn at(step: u64, shape: &[usize]) -> Self {
        if step <= 1 {
            Self::WHOLE
        } else {
            Self::numbered((step / PERIOD) as usize % SHARES, shape)
        }
    }

    fn numbered(number: usize, shape: &[usize]) -> Self {
        if shape.iter().product::<usize>() <= SMALL {
            return Self::WHOLE;
        }
        let axis = (0..shape.len()).rev().max_by_key(|&axis| shape[axis].min(SHARES)).unwrap_or(0);
        let [start, end] = [number, number + 1].map(|it| shape[axis] * it / SHARES);
        Self(Some((axis, start..end)))
    }

    pub fn hash(&self, tensor: TensorRef<'_>) -> Result<u64, Error> {
        let part = match self.0.clone() {
            Some((axis, range)) => tensor.with_layout(tensor.layout().slice(axis, range, 1)?)?,
            None => tensor,
        };
        let mut hasher = Xxh3Default::new();
        for_each_piece(part, true, PIECE_BYTES, |piece| {
            piece.bytes().map(|bytes| hasher.update(bytes))
        })?;
        Ok(hasher.digest())
    }
}

/// As words after the tensor's name, with an index as Python writes it.
impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((axis, Range { start, end })) = self.0 else { return Ok(()) };
        write!(f, " within [{}{start}:{end}]", ":, ".repeat(axis))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_64_steps_notice_any_bit() {
        for shape in [&[5000][..], &[3, 17, 100], &[9, 9, 9, 9], &[7]] {
            let mut values = vec![0u32; shape.iter().product()];
            let hashes = |values: &[u32]| {
                let tensor = TensorRef::from_slice(values, shape).unwrap();
                let due = (1001..1065).filter(|&step| is_due(step));
                Vec::from_iter(due.map(|step| Share::at(step, shape).hash(tensor).unwrap()))
            };
            let clean = hashes(&values);
            for index in (0..values.len()).rev().step_by(97).chain([0]) {
                values[index] = 1 << (index % 32);
                assert_ne!(hashes(&values), clean, "{index} of {shape:?}");
                values[index] = 0;
            }
        }
    }
}
