//! Integers that hold their own row's index, with which a row can pick its own elements.
//!
//! `x[arange(n), i]` is exported that way. The index differs between a batch and a whole run, so
//! whatever else is made from it may be measured, but is no result.

use super::call::Call;
use super::value::{Axis, Element, Int, Spread, Value};

/// More axes than any tensor has.
const MAX_COLUMNS: Int = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Index {
    #[default]
    None,
    /// Each element is `stride` times its row's index, plus an integer within these bounds. That
    /// integer doesn't depend on the index.
    Linear { stride: Int, least: Int, most: Int },
    /// Along the last axis, whether an element is its row's index or doesn't depend on it.
    Columns(Vec<bool>),
    /// Depends on the index in another way.
    Other,
}

impl Index {
    const OWN: Self = Self::Linear { stride: 1, least: 0, most: 0 };

    /// Whether the value depends on where its row is in the batch.
    pub(super) fn moves(&self) -> bool {
        !matches!(self, Self::None | Self::Linear { stride: 0, .. })
    }

    /// For a value of which nothing is known but whether it [moves](Self::moves).
    pub(super) fn unless_it_moves(moves: bool) -> Self {
        if moves { Self::Other } else { Self::None }
    }

    /// Whether these indices stay within their own row on that axis of rows.
    pub(super) fn picks_own(&self, axis: Axis) -> bool {
        matches!((self, axis), (&Self::Linear { stride, least, most }, Axis::Rows(rows))
            if rows == Spread { outer: 1, inner: stride } && 0 <= least && most < stride)
    }

    /// The same for indices whose last axis holds one for each of these axes.
    pub(super) fn picks_own_among(&self, axes: &[Axis]) -> bool {
        let fits = |(&is_own, &axis): (&bool, &Axis)| match is_own {
            true => Self::OWN.picks_own(axis),
            false => !axis.is_rows(),
        };
        match (self, axes) {
            (Self::Columns(columns), _) => {
                columns.len() == axes.len() && columns.iter().zip(axes).all(fits)
            }
            (_, &[axis]) => self.picks_own(axis),
            _ => false,
        }
    }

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
