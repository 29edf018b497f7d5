//! The reductions that NCCL has.

use std::ffi::c_int;

use rankwise_devices::Number;

use crate::{DType, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NcclOp {
    BuiltIn(c_int),
    /// A sum of elements that are first multiplied by this number, which has their dtype.
    PreMulSum([u8; 8]),
}

/// NCCL's number for the dtype's component, and its form of the reduction, if that gives what
/// [`ReduceOp`] describes for so many `ranks`.
pub(crate) fn nccl_codes(dtype: DType, op: ReduceOp, ranks: usize) -> Option<(c_int, NcclOp)> {
    use {DType::*, ReduceOp::*};
    let part = dtype.component();
    let code =
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16].iter().position(|&it| it == part)?;
    let op = match op {
        Sum => NcclOp::BuiltIn(0),
        // Up to 2.29.3, NCCL's average over one rank leaves the last elements unwritten. Its sum copies.
        Avg if part.is_float() => NcclOp::BuiltIn(if ranks == 1 { 0 } else { 4 }),
        ScaledSum(scale) if ranks > 1 => NcclOp::PreMulSum(factor(part, scale)?),
        // It takes a complex number for two real ones, which is right only for sums.
        _ if part != dtype => return None,
        Product => NcclOp::BuiltIn(1),
        // Its minimum and maximum of floats skip a NaN.
        Max | Min if !part.is_float() => NcclOp::BuiltIn(if op == Max { 2 } else { 3 }),
        _ => return None,
    };
    Some((code as c_int, op))
}

/// `scale` as a `dtype`, unless that would round it more than the host does.
fn factor(dtype: DType, scale: f64) -> Option<[u8; 8]> {
    let scale = if dtype == DType::F64 { scale } else { f64::from(scale as f32) };
    let mut bytes = [0; 8];
    dtype.write(Number::Float(scale), &mut bytes[..dtype.size()]);
    (dtype.read(&bytes[..dtype.size()]).to_f64() == scale).then_some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_goes_to_nccl_only_if_the_dtype_holds_it() {
        let op = |dtype, scale| nccl_codes(dtype, ReduceOp::ScaledSum(scale), 2).map(|it| it.1);
        assert_eq!(op(DType::BF16, 0.25), Some(NcclOp::PreMulSum([0x80, 0x3e, 0, 0, 0, 0, 0, 0])));
        assert_eq!(op(DType::F64, 0.1), Some(NcclOp::PreMulSum(0.1f64.to_ne_bytes())));
        assert!(op(DType::F32, 0.1).is_some());
        assert_eq!([op(DType::BF16, 0.1), op(DType::F16, 2f64.powi(-30))], [None, None]);
    }
}
