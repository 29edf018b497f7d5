//! The iteration shape of a call, and the shapes of its outputs.

use rankwise_devices::MAX_RANK;

use crate::expression::Source;
use crate::{Error, Program, Reduction, Result};

/// What all inputs broadcast to.
pub(crate) struct Shape {
    /// Aligned to the right, behind ones.
    lengths: [usize; MAX_RANK],
    rank: usize,
    /// The axis that is reduced.
    pub axis: Option<usize>,
}

impl Shape {
    pub fn new<'a>(inputs: impl Iterator<Item = &'a [usize]>, axis: Option<isize>) -> Result<Self> {
        let mut this = Self { lengths: [1; MAX_RANK], rank: 0, axis: None };
        for (index, shape) in inputs.enumerate() {
            let start = MAX_RANK.checked_sub(shape.len());
            let start = start.ok_or_else(|| Error::ShapeTooLarge { shape: shape.to_vec() })?;
            if this.lengths[start..].iter().zip(shape).any(|(&a, &b)| a != b && a != 1 && b != 1) {
                let (shape, others) = (shape.to_vec(), this.lengths().to_vec());
                return Err(Error::Broadcast { index, shape, others });
            }
            for (length, &own) in this.lengths[start..].iter_mut().zip(shape) {
                *length = if own == 1 { *length } else { own };
            }
            this.rank = this.rank.max(shape.len());
        }
        let elements = this.lengths().iter().try_fold(1isize, |product, &length| {
            product.checked_mul(length.max(1).try_into().ok()?)
        });
        elements.ok_or_else(|| Error::ShapeTooLarge { shape: this.lengths().to_vec() })?;
        if let Some(axis) = axis {
            let index =
                if axis < 0 { this.rank.checked_add_signed(axis) } else { Some(axis as usize) };
            let index = index.filter(|&index| index < this.rank);
            this.axis =
                Some(index.ok_or_else(|| Error::Axis { axis, shape: this.lengths().to_vec() })?);
        }
        Ok(this)
    }

    pub fn lengths(&self) -> &[usize] {
        &self.lengths[MAX_RANK - self.rank..]
    }

    pub fn output(&self, is_reduced: bool) -> impl Iterator<Item = usize> {
        let collapsed = self.axis.filter(|_| is_reduced);
        let lengths = self.lengths().iter().enumerate();
        lengths.map(move |(index, &length)| if Some(index) == collapsed { 1 } else { length })
    }

    /// How many elements a reduction gathers.
    pub fn axis_length(&self) -> usize {
        self.axis.map_or(1, |axis| self.lengths()[axis])
    }

    /// Refuses the maximum or minimum of nothing.
    pub fn check_reductions(&self, program: &Program) -> Result<()> {
        let is_extreme = |source| matches!(source, Source::Reduce(Reduction::Max | Reduction::Min));
        match program.axis.filter(|_| self.axis_length() == 0) {
            Some(axis) if program.nodes.iter().any(|node| is_extreme(node.source)) => {
                Err(Error::EmptyAxis { axis, shape: self.lengths().to_vec() })
            }
            _ => Ok(()),
        }
    }
}

impl Program {
    /// The shape of each output, given the shape of every input, updated ones included.
    pub fn output_shapes(&self, inputs: &[&[usize]]) -> Result<Vec<Vec<usize>>> {
        count("input shapes", self.inputs.len(), inputs.len())?;
        let shape = Shape::new(inputs.iter().copied(), self.axis)?;
        shape.check_reductions(self)?;
        Ok(self.outputs.iter().map(|output| shape.output(output.is_reduced).collect()).collect())
    }
}

pub(crate) fn count(what: &'static str, expected: usize, found: usize) -> Result<()> {
    if expected == found { Ok(()) } else { Err(Error::Count { what, expected, found }) }
}
