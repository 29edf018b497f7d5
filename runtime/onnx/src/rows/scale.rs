//! Dynamic quantisation, whose scale and zero point come from all rows of a batch.
//!
//! That only changes the rounding, as long as they are used to undo that very quantisation and
//! for nothing else.

use super::call::Call;
use super::value::{Found, Scale, Sources};

const OWN_SCALE: &str = "depends on each batch's own scale by more than its rounding";

impl Scale {
    /// Of the output at `place`.
    pub(super) fn after(call: &Call, place: usize) -> Found<Self> {
        let inputs = || call.inputs.iter().flatten();
        if matches!(call.operator, "Shape" | "Size") {
            return Ok(Self::None);
        } else if !inputs().all(|input| input.scale.is_plain()) {
            return undone(call).ok_or(OWN_SCALE);
        }
        let has_rows = inputs().any(|input| input.has_rows());
        Ok(match (call.operator, has_rows, place) {
            ("DynamicQuantizeLinear", true, 0) => Self::Quantized(call.number),
            ("DynamicQuantizeLinear", true, 1) => Self::Factor([0, call.number]),
            ("DynamicQuantizeLinear", true, _) => Self::ZeroPoint(call.number),
            (
                "com.microsoft.DynamicQuantizeMatMul" | "com.microsoft.DynamicQuantizeLSTM",
                true,
                _,
            ) => Self::Applied,
            _ if inputs().any(|input| input.scale == Self::Applied) => Self::Applied,
            _ => Self::None,
        })
    }
}

/// The result of a node that takes a part of a quantisation, if it is a step in undoing that.
fn undone(call: &Call) -> Option<Scale> {
    use Scale::{Applied, Factor, Pending};
    let mut scales =
        Vec::from_iter(call.inputs.iter().map(|it| it.map_or(Scale::None, |it| it.scale)));
    let mut take = |index: usize| scales.get_mut(index).map(std::mem::take).unwrap_or_default();
    let result = match call.operator {
        "Identity" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Transpose" => take(0),
        // To `float`, `float16`, `double` or `bfloat16`.
        "Cast" if matches!(call.integer("to", 0), 1 | 10 | 11 | 16) => {
            Some(take(0)).filter(|it| matches!(it, Factor(_) | Pending(_)))?
        }
        "Mul" => match (take(0), take(1)) {
            (Pending(a), Factor(b)) | (Factor(a), Pending(b)) if a == b => Applied,
            (Factor(a), Factor(b)) => Factor(join(a, b)?),
            (it @ Pending(_), other) | (other, it @ Pending(_)) if other.is_plain() => it,
            (it @ Factor(_), Scale::None) | (Scale::None, it @ Factor(_))
                if call.inputs.iter().flatten().all(|input| input.is_shared()) =>
            {
                it
            }
            _ => return None,
        },
        "MatMulInteger" | "ConvInteger" => Pending(centred(&mut take, &[(0, 2), (1, 3)])?),
        "DequantizeLinear" | "com.microsoft.DequantizeLinear" => scaled(take, &[(0, 2)], &[1])?,
        "com.microsoft.MatMulIntegerToFloat" => scaled(take, &[(0, 4), (1, 5)], &[2, 3])?,
        "com.microsoft.DynamicQuantizeMatMul" => scaled(take, &[(1, 3)], &[2])?,
        "com.microsoft.QAttention" => scaled(take, &[(0, 6)], &[3, 4])?,
        _ => return None,
    };
    scales.into_iter().all(Scale::is_plain).then_some(result)
}

/// The scales that a product lacks. `operands` are the places of integers and their zero points.
fn centred(mut input: impl FnMut(usize) -> Scale, operands: &[(usize, usize)]) -> Option<Sources> {
    operands.iter().try_fold([0; 2], |all, &(data, zero)| match (input(data), input(zero)) {
        (Scale::Quantized(a), Scale::ZeroPoint(b)) if a == b => join(all, [0, a]),
        (data, zero) => (data.is_plain() && zero.is_plain()).then_some(all),
    })
}

/// The same for an operator that also multiplies by the inputs at `factors`.
fn scaled(
    mut input: impl FnMut(usize) -> Scale,
    operands: &[(usize, usize)],
    factors: &[usize],
) -> Option<Scale> {
    let given = factors.iter().try_fold([0; 2], |all, &index| match input(index) {
        Scale::Factor(sources) => join(all, sources),
        other => other.is_plain().then_some(all),
    });
    (given? == centred(input, operands)?).then_some(Scale::Applied)
}

fn join(a: Sources, b: Sources) -> Option<Sources> {
    (a[0] == 0 && b[0] == 0).then(|| [a[1].min(b[1]), a[1].max(b[1])])
}
