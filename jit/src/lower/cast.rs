//! Moves values between dtypes, and between memory and lanes.
//!
//! A lane always holds a value that its dtype could: a rounded float, an extended integer.

use rankwise_devices::DType;

use super::{Lane, Primitive, Value};
use crate::expression::range;

pub(crate) fn load(operand: usize, dtype: DType) -> Value {
    match dtype {
        DType::BF16 => load(operand, DType::U16).shift_left(16).read_as(Lane::F32),
        DType::Bool => {
            let byte = load(operand, DType::U8).read_as(Lane::I32);
            byte.pattern(0).less(byte)
        }
        _ => Value::new(Primitive::Load(operand, dtype), Lane::of(dtype), &[]),
    }
}

pub(crate) fn store(operand: usize, dtype: DType, value: Value) {
    let (dtype, value) = match dtype {
        DType::BF16 => (DType::U16, value.bits().shift_right(16)),
        DType::Bool => (DType::U8, value.mask_for(Lane::U32).shift_right(31)),
        DType::F16 => (dtype, value.before(&Primitive::RoundToHalf).unwrap_or(value)),
        _ => (dtype, value),
    };
    Value::new(Primitive::Store(operand, dtype), Lane::of(dtype), &[value]);
}

/// The value as it is kept in scratch space, which is in the dtype of [`Lane::of`].
pub(crate) fn to_scratch(value: Value, dtype: DType) -> Value {
    if dtype == DType::Bool { value.mask_for(Lane::U32) } else { value }
}

/// Rounds or wraps the result of arithmetic to a dtype that is smaller than its lane.
pub(crate) fn narrow(value: Value, dtype: DType) -> Value {
    match dtype {
        DType::F16 => value.unary(Primitive::RoundToHalf),
        DType::BF16 => value.unary(Primitive::RoundToBrain),
        DType::I8 => value.shift_left(24).shift_right(24),
        DType::I16 => value.shift_left(16).shift_right(16),
        DType::U8 => value & value.pattern(0xff),
        DType::U16 => value & value.pattern(0xffff),
        _ => value,
    }
}

pub(crate) fn cast(value: Value, from: DType, to: DType) -> Value {
    let lane = Lane::of(to);
    if to == DType::Bool {
        return !value.equal(value.pattern(0));
    }
    if from == DType::Bool {
        return Value::constant(0, lane).number(1.0).only_if(value);
    }
    if from.is_float() && !to.is_float() {
        return saturate(value, to);
    }
    // Processors convert signed integers faster.
    let value =
        if matches!(from, DType::U8 | DType::U16) { value.read_as(Lane::I32) } else { value };
    let fits_f32 = from.size() <= 2 || from == DType::F32;
    if matches!(to, DType::F16 | DType::BF16) && !fits_f32 {
        return narrow(single_rounded_to_odd(double_rounded_to_odd(value)), to);
    }
    narrow(value.convert(lane), to)
}

fn saturate(value: Value, to: DType) -> Value {
    let (least, most) = range(to);
    // Both are powers of two or zero, and so exact.
    let (low, beyond) = (value.number(least as f64), value.number((most + 1) as f64));
    let in_range = value.binary(Primitive::Greater, low).only_if(value.less(beyond));
    let whole = in_range.convert(if to.size() < 4 { Lane::I32 } else { Lane::of(to) });
    beyond.less_equal(value).select(whole.pattern(most as u64), whole).read_as(Lane::of(to))
}

/// Rounding to odd leaves a trace of all that was lost, so that a later rounding to fewer bits
/// gives what one rounding would have.
fn single_rounded_to_odd(double: Value) -> Value {
    let single = double.convert(Lane::F32);
    let back = single.convert(Lane::F64);
    let went_outwards = magnitude(double).less(magnitude(back)).mask_for(Lane::F32);
    let truncated = single.bits() + went_outwards;
    (truncated | truncated.pattern(1).only_if(!back.equal(double))).read_as(Lane::F32)
}

fn double_rounded_to_odd(value: Value) -> Value {
    if value.lane.is_float() || !value.lane.is_wide() {
        return value.convert(Lane::F64);
    }
    let spare = value.pattern(0x7ff);
    let odd = (value | ((value & spare) + spare)) & !spare;
    let double = value.convert(Lane::F64);
    let is_exact = magnitude(double).less(double.number((1u64 << 53) as f64));
    is_exact.select(double, odd.convert(Lane::F64))
}

/// The absolute value of a float.
pub(super) fn magnitude(value: Value) -> Value {
    value & !value.number(-0.0)
}
