//! Transcendental functions, written once for the interpreter and for generated code.
//!
//! Each is a fixed sequence of the operations of [`Real`], so its result depends on nothing but its
//! arguments. [`Op`](crate::Op) states the errors.
//!
//! `tools/fit.py` derives the coefficients by Remez's exchange, and rewrites `tables.rs`. It needs
//! mpmath.

mod arithmetic;
mod circular;
mod division;
mod exponential;
mod gaussian;
mod inverse_circular;
mod logarithm;
mod real;
mod tables;
#[cfg(test)]
mod tests;

pub(crate) use circular::{cos, sin};
pub(crate) use division::{floor_div, fmod};
pub(crate) use exponential::{exp, expm1, sigmoid, tanh};
pub(crate) use gaussian::{erf, erfc, gelu};
pub(crate) use inverse_circular::{acos, asin, atan2};
pub(crate) use logarithm::{log, log_add_exp, log1p, pow};
pub(crate) use real::Real;
