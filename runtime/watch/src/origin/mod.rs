//! Where each NaN and infinity of a step came from.

mod taint;
mod tracer;

pub use self::taint::{Operand, Origin, Source, Taint, value_of};
pub(crate) use self::tracer::Tracer;
