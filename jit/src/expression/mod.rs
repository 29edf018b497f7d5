//! What a kernel computes, apart from where and how.

mod expr;
mod op;
mod operators;
mod program;
mod scalar;

pub use self::expr::Expr;
pub use self::op::{Op, Reduction};
pub use self::operators::Operand;
pub use self::program::{DTYPES, Program, ProgramBuilder};
pub(crate) use self::program::{Extent, Node, Source};
pub use self::scalar::Scalar;
pub(crate) use self::scalar::range;
