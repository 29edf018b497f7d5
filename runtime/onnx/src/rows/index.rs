//! Integers that hold their own row's index, with which a row can pick its own elements.
//!
//! `x[arange(n), i]` is exported that way. The index differs between a batch and a whole run, so
//! whatever else is made from it may be measured, but is no result.

use super::call::Call;
use super::value::{Axis, Element, Index, Int, Value};

/// More axes than any tensor has.
const MAX_COLUMNS: Int = 64;

impl Index {
    /// Of the first output, which has this shape, if the operator keeps anything known.
    pub(super) fn after(call: &Call, shape: &[Axis]) -> Option<Self> {
        let operand = |index| linear(call.input(index)?);
        let (stride, least, most) = match call.operator {
            "Range" => match (operand(0)?, operand(2)?, shape) {
                ((0, 0, 0), (0, 1, 1), [Axis::Rows(rows)]) => (rows.each(), 0, rows.each() - 1),
                ((0, start, _), (0, 1, 1), [len])
                    if call.elements(0)? == [Element::Integer(start)] =>
                {
                    (0, start, start + len.len()? - 1)
                }
                _ => return None,
            },
            "ArgMax" | "ArgMin" if !call.input(0)?.index.moves() => {
                let data = call.weight(0).ok()?;
                (0, 0, data[call.axis(0, data.len()).ok()?].len()? - 1)
            }
            "Identity" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Transpose"
            | "Expand" => operand(0)?,
            // To `int32` or `int64`.
            "Cast" if matches!(call.integer("to", 0), 6 | 7) => operand(0)?,
            "Add" => operand(0).zip(operand(1)).map(|(a, b)| (a.0 + b.0, a.1 + b.1, a.2 + b.2))?,
            "Mul" => match (operand(0)?, operand(1)?) {
                (it, (0, by @ 1.., also)) | ((0, by @ 1.., also), it) if by == also => {
                    (it.0 * by, it.1 * by, it.2 * by)
                }
                _ => return None,
            },
            "Concat" if call.axis(0, shape.len()) == Ok(shape.len().checked_sub(1)?) => {
                return columns(call, shape.last()?.len()?);
            }
            _ => return None,
        };
        let is_narrow = [stride, least, most].iter().all(|&it| i32::try_from(it).is_ok());
        is_narrow.then_some(Self::Linear { stride, least, most })
    }
}

/// The stride and the bounds.
fn linear(value: &Value) -> Option<(Int, Int, Int)> {
    if let Index::Linear { stride, least, most } = value.index {
        return Some((stride, least, most));
    }
    let known =
        value.elements.as_ref()?.iter().map(|it| it.integer()).collect::<Option<Vec<_>>>()?;
    Some((0, *known.iter().min()?, *known.iter().max()?))
}

fn columns(call: &Call, len: Int) -> Option<Index> {
    let mut columns = Vec::new();
    for input in call.inputs.iter().flatten() {
        let is_own = input.index == Index::OWN;
        if len > MAX_COLUMNS || (input.index.moves() && !is_own) {
            return None;
        }
        columns.extend(vec![is_own; input.shape.as_ref()?.last()?.len()? as usize]);
    }
    columns.contains(&true).then_some(Index::Columns(columns))
}
