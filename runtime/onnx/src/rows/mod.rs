//! Proves from a model's graph that its rows don't affect each other.
//!
//! The graph is followed with the real shapes, and a symbol for the number of rows. Each value is
//! one of four things:
//!
//! - *shared*: the same in every batch as in one whole run;
//! - a tensor with one axis of *rows*, in which what belongs to a row depends on no other row;
//! - a small tensor that *counts* the rows, as a shape does;
//! - a doubt, which spreads to all that is made from it.
//!
//! Whatever no rule covers is a doubt, so a gap in the rules costs speed and never a result.

mod call;
mod fold;
mod index;
mod operators;
mod results;
mod scale;
mod value;
mod walk;

use self::value::{Axis, Scale, Spread, Value};
use crate::Result;
use crate::file::graph::Program;

/// Whether a model gives the same in batches of rows as in one run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rows {
    /// Each row of an output depends only on that row of the inputs.
    Independent,
    /// They would be independent, but the model quantises dynamically, with a scale for each batch.
    SharingScales,
    /// Rows affect each other, or the graph doesn't show that they don't. This says where.
    Unproven(String),
}

pub(crate) fn decide<'a>(
    model: &[u8],
    inputs: impl Iterator<Item = (&'a str, (&'a [usize], bool))>,
    outputs: &[&str],
) -> Result<Rows> {
    let input = |(name, (shape, is_split)): (_, (&[usize], bool))| {
        let mut shape = Vec::from_iter(shape.iter().map(|&len| Axis::of(len as _)));
        if let (true, Some(first)) = (is_split, shape.first_mut()) {
            *first = Axis::Rows(Spread::PLAIN);
        }
        (name, Value::of(shape))
    };
    let results = walk::model(&Program::read(model)?, inputs.map(input).collect(), outputs);
    let mut rows = Rows::Independent;
    for (name, result) in outputs.iter().zip(results) {
        let value = match result {
            Ok(value) => value,
            Err(doubt) => return Ok(Rows::Unproven(doubt.to_string())),
        };
        let fault = match (value.shape.as_deref(), value.scale) {
            _ if value.index.moves() => "depends on each row's place among the rows",
            (Some([Axis::Rows(Spread::PLAIN), ..]), Scale::None) => continue,
            (Some([Axis::Rows(Spread::PLAIN), ..]), Scale::Applied) => {
                rows = Rows::SharingScales;
                continue;
            }
            (Some([Axis::Rows(Spread::PLAIN), ..]), _) => {
                "is quantised with each batch's own scale"
            }
            _ => "does not have one row for each row of the inputs",
        };
        return Ok(Rows::Unproven(format!("the output {name:?} {fault}")));
    }
    Ok(rows)
}
