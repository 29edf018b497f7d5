//! What a kernel computes, apart from where and how.

mod expr;
mod op;
mod operators;
mod program;
mod scalar;

pub use self::expr::Expr;
pub use self::op::{DTYPES, Op, Reduction};
pub use self::operators::Operand;
pub(crate) use self::program::{Extent, Node, Source};
pub use self::program::{Program, ProgramBuilder};
pub use self::scalar::Scalar;
pub(crate) use self::scalar::range;
