//! A collective from its caller's words to what a carrier needs.
//!
//! An [`Operation`] is what was asked for, and [`Buffers`] what it was asked of. The checker makes a
//! [`Plan`] of the two, which has the [`Call`](crate::Call) that ranks compare.

mod buffers;
mod check;
mod layout;
mod plan;
mod request;

pub(crate) use buffers::{Buffers, input, list, lists, one, pair};
pub(crate) use check::{Checked, Extent, check_len, check_root, reducer};
pub(crate) use layout::Span;
pub(crate) use plan::Plan;
pub(crate) use request::Operation;
