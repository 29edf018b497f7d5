//! What follows for a node's outputs, from all the rules together.

use super::call::Call;
use super::value::{COUNTS, Found, Index, MIXES, Scale, Shape, UNCLEAR, Value};
use super::{fold, operators};

impl Call<'_> {
    /// One for each output.
    pub(super) fn results(&self) -> Found<Vec<Found<Value>>> {
        let rule = operators::rule(self)?;
        let is_shared = self.inputs.iter().flatten().all(|input| input.is_shared());
        let shapes = if is_shared { rule(self).unwrap_or_default() } else { rule(self)? };
        let mut folded = shapes.first().and_then(|shape| fold::elements(self, shape));
        for (input, answered) in self.inputs.iter().zip(&self.answered) {
            if input.is_some_and(Value::has_rows) && !answered.get().rows {
                return Err(UNCLEAR);
            } else if input.is_some_and(Value::counts) && !answered.get().count && folded.is_none()
            {
                return Err(COUNTS);
            }
        }
        let is_measure = matches!(self.operator, "Shape" | "Size");
        let mut inputs = self.inputs.iter().zip(&self.answered);
        let moves = inputs.any(|(input, answered)| {
            input.is_some_and(|it| it.index.moves()) && !answered.get().index && !is_measure
        });
        let mut index = shapes.first().and_then(|shape| Index::after(self, shape));
        let result = |place| {
            let scale = Scale::after(self, place)?;
            let mut value = match shapes.get(place) {
                Some(shape) => Value::of(Shape::clone(shape)),
                None if is_shared => Value::default(),
                None => return Err(UNCLEAR),
            };
            let has_rows = self.inputs.iter().flatten().any(|input| input.has_rows());
            let may_lose_rows = scale.is_parameter() || is_measure || self.operator == "CastLike";
            match value.shape.iter().flatten().filter(|axis| axis.is_rows()).count() {
                0 if has_rows && !may_lose_rows => return Err(MIXES),
                0 | 1 => {}
                _ => return Err(MIXES),
            }
            value.elements = folded.take().or(value.elements);
            // What is known of the first output doesn't hold of any other.
            let index =
                index.take().filter(|_| place == 0).unwrap_or(Index::unless_it_moves(moves));
            Ok(Value { scale, index, ..value })
        };
        Ok((0..self.outputs).map(result).collect())
    }
}
