//! Element-wise reductions over bytes.
//!
//! Every binary operation here is commutative bit for bit, NaN and signed zeros included. That is
//! what lets two ranks swap values, combine them in opposite orders, and still agree.

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
mod blocks;
mod convert;
mod finite;
#[allow(unsafe_code)]
mod kernel;
mod op;
#[allow(unsafe_code)]
mod portable;
#[allow(unsafe_code)]
mod reducer;
mod residual;
mod table;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
#[allow(unsafe_code)]
mod vectors;

pub(crate) use blocks::{BLOCK, Blocks};
pub(crate) use convert::{narrow, widen};
pub(crate) use finite::first_not_finite;
pub use op::ReduceOp;
pub(crate) use reducer::{Pointers, Reducer};
pub(crate) use residual::{keep_residual, take_residual};
