//! The dtypes of weights and gradients, and their memory.
#![allow(unsafe_code)]

use std::{ptr, slice};

use half::slice::HalfFloatSliceExt;
use pyo3::prelude::*;
use rankwise_collectives::{DType, bf16, f16};

use super::rule::Float;
use crate::arrays::refusal;

/// The elements that go through all stages of an update together. They are few, so that the core
/// has loads from every tensor under way at once.
pub(super) const STRIPE: usize = 64;

pub(super) fn float_named(name: &str) -> PyResult<DType> {
    match name.parse() {
        Ok(dtype @ (DType::F16 | DType::BF16 | DType::F32 | DType::F64)) => Ok(dtype),
        _ => Err(refusal(format_args!("rankwise.optim can't update {name}"))),
    }
}

pub(super) trait Element: Copy + Default {
    type Wide: Float;
    const IS_NARROW: bool = size_of::<Self>() < size_of::<Self::Wide>();

    /// Whether the two have the same bits.
    fn is(self, other: Self) -> bool;
    fn widen(from: &[Self], into: &mut [Self::Wide]);
    fn narrow(from: &[Self::Wide], into: &mut [Self]);
}

macro_rules! elements {
    ($($element:ty: $wide:ty, |$from:ident, $into:ident| $widen:expr, $narrow:expr;)*) => {$(
        impl Element for $element {
            type Wide = $wide;

            #[inline(always)]
            fn is(self, other: Self) -> bool {
                self.to_bits() == other.to_bits()
            }

            #[inline(always)]
            fn widen($from: &[Self], $into: &mut [$wide]) {
                $widen
            }

            #[inline(always)]
            fn narrow($from: &[$wide], $into: &mut [Self]) {
                $narrow
            }
        }
    )*};
}

elements! {
    f32: f32, |from, into| into.copy_from_slice(from), into.copy_from_slice(from);
    f64: f64, |from, into| into.copy_from_slice(from), into.copy_from_slice(from);
    f16: f32, |from, into| from.convert_to_f32_slice(into), into.convert_from_f32_slice(from);
    bf16: f32, |from, into| convert(from, into, bf16::to_f32), convert(from, into, bf16::from_f32);
}

#[inline(always)]
fn convert<A: Copy, B>(from: &[A], into: &mut [B], one: impl Fn(A) -> B) {
    for (into, &from) in into.iter_mut().zip(from) {
        *into = one(from);
    }
}

/// # Safety
/// `address` is of at least `start + len` aligned elements, and nothing writes these.
#[inline(always)]
pub(super) unsafe fn at<'a, T>(address: usize, start: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance::<T>(address).add(start), len) }
}

/// # Safety
/// `address` is of at least `start + len` aligned elements, and nothing else uses these.
#[inline(always)]
pub(super) unsafe fn at_mut<'a, T>(address: usize, start: usize, len: usize) -> &'a mut [T] {
    let first = ptr::with_exposed_provenance_mut::<T>(address);
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(first.add(start), len) }
}
