//! Reading a tensor's elements, whatever its dtype, strides and device.

mod finite;
mod non_finite;
mod pieces;
mod statistics;
#[cfg(test)]
mod tests;

pub use self::finite::{find_non_finite, is_finite};
pub use self::non_finite::NonFinite;
pub use self::pieces::{dtype_of, for_each_piece};
pub(crate) use self::statistics::Extras;
pub use self::statistics::Statistics;
