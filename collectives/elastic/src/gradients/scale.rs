//! A batch's weighted part of a sum.

use rankwise_collectives::{DType, bf16, f16};

/// Sets `sum` to `weight` times `part`, plus what it held if it `adds`.
pub(super) type Kernel = fn(sum: &mut [u8], part: &[u8], weight: f64, adds: bool);

macro_rules! kernel {
    ($element:ty, $wide:ty, $widen:expr, $narrow:expr) => {
        |sum, part, weight, adds| {
            let read = |bytes: &[u8; _]| $widen(<$element>::from_ne_bytes(*bytes));
            let pairs = sum.as_chunks_mut().0.iter_mut().zip(part.as_chunks().0);
            let weight = weight as $wide;
            if adds {
                pairs.for_each(|(sum, it)| {
                    *sum = $narrow(read(sum) + weight * read(it)).to_ne_bytes()
                });
            } else {
                pairs.for_each(|(sum, it)| *sum = $narrow(weight * read(it)).to_ne_bytes());
            }
        }
    };
}

pub(super) fn kernel(dtype: DType) -> Option<Kernel> {
    Some(match dtype.component() {
        DType::F16 => kernel!(f16, f32, f16::to_f32, f16::from_f32),
        DType::BF16 => kernel!(bf16, f32, bf16::to_f32, bf16::from_f32),
        DType::F32 => kernel!(f32, f32, f32::from, f32::from),
        DType::F64 => kernel!(f64, f64, f64::from, f64::from),
        _ => return None,
    })
}
