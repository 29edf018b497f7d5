//! Elements as bytes, and their reduction written the slow and obvious way.

use rankwise_collectives::{DType, ReduceOp, bf16, f16};

/// Test data repeats after this many elements, which keeps long cases cheap. It is a prime, so data
/// that is off by any number of pieces still looks wrong.
const PERIOD: usize = 509;

fn repeat(period: &[u8], bytes: usize) -> Vec<u8> {
    let mut all = period.repeat(bytes.div_ceil(period.len().max(1)));
    all.truncate(bytes);
    all
}

fn word(element: &[u8]) -> u64 {
    element.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

fn float(dtype: DType, element: &[u8]) -> f64 {
    let word = word(element);
    match dtype {
        DType::F16 => f16::from_bits(word as u16).to_f64(),
        DType::BF16 => bf16::from_bits(word as u16).to_f64(),
        DType::F32 => f32::from_bits(word as u32).into(),
        _ => f64::from_bits(word),
    }
}

fn float_bits(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// Any bits for integers, and for floats a magnitude between 1/2 and 2.
pub fn random(dtype: DType, len: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut period = Vec::new();
    for _ in 0..len.min(PERIOD) {
        let sign = if rng.bool() { 1.0 } else { -1.0 };
        let word = match dtype {
            DType::Bool => rng.u64(0..2),
            _ if dtype.is_float() => float_bits(dtype, sign * (0.5 + 1.5 * rng.f64())),
            _ => rng.u64(..),
        };
        period.extend(&word.to_le_bytes()[..dtype.size()]);
    }
    repeat(&period, len * dtype.size())
}

fn fold_floats(dtype: DType, op: ReduceOp, elements: &[&[u8]]) -> u64 {
    // One operation on two `f32`s, done in `f64` and rounded, gives what `f32` itself would.
    let round = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
    let values = elements.iter().map(|element| float(dtype, element));
    let folded = values.reduce(|a, b| match op {
        ReduceOp::Product => round(a * b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        _ => round(a + b),
    });
    let value = match op {
        ReduceOp::Avg => folded.unwrap() / elements.len() as f64,
        ReduceOp::ScaledSum(scale) => folded.unwrap() * round(scale),
        _ => folded.unwrap(),
    };
    float_bits(dtype, value)
}

fn fold_integers(dtype: DType, op: ReduceOp, elements: &[&[u8]]) -> u64 {
    let unused = 128 - 8 * dtype.size();
    let wrap = |value: i128| match dtype {
        DType::Bool => value.min(1),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => value << unused >> unused,
        _ => ((value as u128) << unused >> unused) as i128,
    };
    let values = elements.iter().map(|element| wrap(word(element).into()));
    let folded = values.reduce(|a, b| match op {
        ReduceOp::Product => wrap(a.wrapping_mul(b)),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::And => a & b,
        ReduceOp::Or => a | b,
        ReduceOp::Xor => a ^ b,
        _ => wrap(a + b),
    });
    (folded.unwrap() / if op == ReduceOp::Avg { elements.len() as i128 } else { 1 }) as u64
}

/// The left fold of tensors that [`random`] made.
pub fn reduce(dtype: DType, op: ReduceOp, tensors: &[Vec<u8>]) -> Vec<u8> {
    let (width, bytes) = (dtype.size(), tensors[0].len());
    let fold = if dtype.is_float() { fold_floats } else { fold_integers };
    let mut period = Vec::new();
    for start in (0..bytes).step_by(width).take(PERIOD) {
        let elements: Vec<&[u8]> = tensors.iter().map(|it| &it[start..start + width]).collect();
        period.extend(&fold(dtype, op, &elements).to_le_bytes()[..width]);
    }
    repeat(&period, bytes)
}

/// Whether another order of rounding can explain the difference between two reduced elements.
pub fn is_close(dtype: DType, op: ReduceOp, ranks: usize, found: &[u8], wanted: &[u8]) -> bool {
    let epsilon = match dtype {
        DType::F16 => f16::EPSILON.to_f64(),
        DType::BF16 => bf16::EPSILON.to_f64(),
        DType::F32 => f32::EPSILON.into(),
        DType::F64 => f64::EPSILON,
        _ => return false,
    };
    let (found, wanted, ranks) = (float(dtype, found), float(dtype, wanted), ranks as f64);
    let magnitude = match op {
        ReduceOp::Sum => 2.0 * ranks,
        ReduceOp::ScaledSum(scale) => 2.0 * ranks * scale.abs(),
        ReduceOp::Avg => 2.0,
        ReduceOp::Product => wanted.abs(),
        _ => return false,
    };
    (found - wanted).abs() <= ranks * epsilon * magnitude
}
