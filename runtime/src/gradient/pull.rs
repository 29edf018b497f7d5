//! What a rule of differentiation is given.

use crate::Value;
use crate::graph::operation::Operation;

/// One step backwards: from the gradient of a node's output to that of one operand.
pub(super) struct Pull<'a> {
    pub inputs: &'a [Value],
    pub output: &'a Value,
    pub gradient: &'a Value,
    pub operand: usize,
}

impl Pull<'_> {
    /// Sums over the axes along which the operand was broadcast.
    pub fn unbroadcast(&self, gradient: Value) -> Value {
        let input = &self.inputs[self.operand];
        match (gradient.fact(), input.fact()) {
            (Ok(have), Ok(want)) if have.has_shape_of(&want) => gradient,
            _ => gradient.then(Operation::SumLike, &[input]),
        }
    }
}
