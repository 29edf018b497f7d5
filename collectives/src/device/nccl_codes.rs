//! The reductions that NCCL has.

use std::ffi::c_int;

use crate::{DType, ReduceOp};

/// NCCL's numbers for the dtype's component and for the reduction, if it gives what [`ReduceOp`]
/// describes.
pub(crate) fn nccl_codes(dtype: DType, op: ReduceOp) -> Option<(c_int, c_int)> {
    use {DType::*, ReduceOp::*};
    let part = dtype.component();
    let is_right = match op {
        Avg => part.is_float(),
        // It takes a complex number for two real ones, which is right only for sums.
        _ => op == Sum || part == dtype,
    };
    let dtype =
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16].iter().position(|&it| it == part)?;
    let op = [Sum, Product, Max, Min, Avg].iter().position(|&it| it == op)?;
    is_right.then_some((dtype as c_int, op as c_int))
}
