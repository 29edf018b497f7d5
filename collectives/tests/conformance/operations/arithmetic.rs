//! Elements as bytes, and their reduction written the slow and obvious way.

use rankwise_collectives::devices::{DTypeClass, Number};
use rankwise_collectives::{DType, ReduceOp};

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

/// The real part of a float or a complex number, and the imaginary one.
fn parts(dtype: DType, element: &[u8]) -> [f64; 2] {
    match dtype.read(element) {
        Number::Complex(re, im) => [re, im],
        real => [real.to_f64(), 0.0],
    }
}

/// One operation on two `f32`s, done in `f64` and rounded, gives what `f32` itself would.
fn round(dtype: DType, value: f64) -> f64 {
    if dtype.component() == DType::F64 { value } else { f64::from(value as f32) }
}

fn encode(dtype: DType, number: Number) -> Vec<u8> {
    let mut element = vec![0; dtype.size()];
    dtype.write(number, &mut element);
    element
}

/// Any bits for integers, and for floats and the parts of complex numbers a magnitude between 1/2
/// and 2.
pub fn random(dtype: DType, len: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut period = Vec::new();
    for _ in 0..len.min(PERIOD) {
        let mut float = || if rng.bool() { 1.0 } else { -1.0 } * (0.5 + 1.5 * rng.f64());
        let number = match dtype {
            DType::Bool => Number::Integer(rng.i128(0..2)),
            _ if dtype.is_integer() => Number::Integer(rng.u64(..).into()),
            _ => Number::Complex(float(), float()),
        };
        period.extend(encode(dtype, number));
    }
    repeat(&period, len * dtype.size())
}

fn fold_floats(dtype: DType, op: ReduceOp, elements: &[&[u8]]) -> Number {
    let round = |value: f64| round(dtype, value);
    let values = elements.iter().map(|element| parts(dtype, element));
    let folded = values.reduce(|[a, b], [c, d]| match op {
        ReduceOp::Product => [round(a * c) - round(b * d), round(a * d) + round(b * c)].map(round),
        ReduceOp::Min => [a.min(c), 0.0],
        ReduceOp::Max => [a.max(c), 0.0],
        _ => [a + c, b + d].map(round),
    });
    let [re, im] = folded.unwrap().map(|part| match op {
        ReduceOp::Avg => round(part / elements.len() as f64),
        ReduceOp::ScaledSum(scale) => round(part * round(scale)),
        _ => part,
    });
    Number::Complex(re, im)
}

fn fold_integers(dtype: DType, op: ReduceOp, elements: &[&[u8]]) -> Number {
    let unused = 128 - 8 * dtype.size();
    let wrap = |value: i128| match dtype.class() {
        DTypeClass::Bool => value.min(1),
        DTypeClass::Signed => value << unused >> unused,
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
    Number::Integer(folded.unwrap() / if op == ReduceOp::Avg { elements.len() as i128 } else { 1 })
}

/// The left fold of tensors that [`random`] made.
pub fn reduce(dtype: DType, op: ReduceOp, tensors: &[Vec<u8>]) -> Vec<u8> {
    let (width, bytes) = (dtype.size(), tensors[0].len());
    let fold = if dtype.component().is_float() { fold_floats } else { fold_integers };
    let mut period = Vec::new();
    for start in (0..bytes).step_by(width).take(PERIOD) {
        let elements: Vec<&[u8]> = tensors.iter().map(|it| &it[start..start + width]).collect();
        period.extend(encode(dtype, fold(dtype, op, &elements)));
    }
    repeat(&period, bytes)
}

/// Whether another order of rounding can explain the difference between two reduced elements.
pub fn is_close(dtype: DType, op: ReduceOp, ranks: usize, found: &[u8], wanted: &[u8]) -> bool {
    if !dtype.component().is_float() {
        return false;
    }
    let epsilon = 2f64.powi(1 - dtype.digits() as i32);
    let (found, wanted, ranks) = (parts(dtype, found), parts(dtype, wanted), ranks as f64);
    let magnitude = match op {
        ReduceOp::Sum => 2.0 * ranks,
        ReduceOp::ScaledSum(scale) => 2.0 * ranks * scale.abs(),
        ReduceOp::Avg => 2.0,
        // Each step of a complex product rounds three times.
        ReduceOp::Product if wanted[1] != 0.0 => 3.0 * wanted[0].hypot(wanted[1]),
        ReduceOp::Product => wanted[0].abs(),
        _ => return false,
    };
    (found[0] - wanted[0]).hypot(found[1] - wanted[1]) <= ranks * epsilon * magnitude
}
