//! Dynamic quantisation, whose scale comes from all rows of a batch.
//!
//! That only changes the rounding, as long as the scale is used to undo the quantisation and for
//! nothing else.

use super::value::{Found, MIXES, UNCLEAR, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scale {
    #[default]
    None,
    /// Numbers that were quantised and scaled back, or are made from such.
    Applied,
    /// A scale or zero point, or what is made from these and shared values.
    Factor,
    /// Integers that still lack their scale.
    Pending,
}

impl Scale {
    /// Of the output at `place`.
    pub(super) fn after(operator: &str, inputs: &[Option<&Value>], place: usize) -> Found<Self> {
        let has = |scale| inputs.iter().flatten().any(|input| input.scale == scale);
        let has_rows = inputs.iter().flatten().any(|input| input.has_rows());
        let most = inputs.iter().flatten().map(|input| input.scale).max().unwrap_or_default();
        Ok(match operator {
            "Shape" | "Size" => Self::None,
            "DynamicQuantizeLinear" if has_rows && most <= Self::Applied => match place {
                0 => Self::Pending,
                _ => Self::Factor,
            },
            "DynamicQuantizeLinear" if has_rows => return Err(UNCLEAR),
            "com.microsoft.DynamicQuantizeMatMul" | "com.microsoft.DynamicQuantizeLSTM"
                if has_rows && most == Self::None =>
            {
                Self::Applied
            }
            "Mul"
            | "DequantizeLinear"
            | "com.microsoft.MatMulIntegerToFloat"
            | "com.microsoft.QAttention"
                if has(Self::Pending) && has(Self::Factor) =>
            {
                Self::Applied
            }
            _ if most == Self::Factor && has_rows => return Err(MIXES),
            _ => most,
        })
    }

    pub(super) fn either(self, other: Self) -> Found<Self> {
        let most = self.max(other);
        if self == other || most == Self::Applied { Ok(most) } else { Err(UNCLEAR) }
    }
}
