#![doc = include_str!("../README.md")]

mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod error;
mod expression;
mod jit;
mod kernel;
mod lower;
mod math;
pub mod native;
mod shapes;
mod strides;
mod tools;

pub use rankwise_devices as devices;
pub use rankwise_devices::{DType, DeviceId, Layout, Stream, TensorMut, TensorRef, bf16, f16};

pub use self::error::{Error, Result};
pub use self::expression::{DTYPES, Expr, Op, Operand, Program, ProgramBuilder, Reduction, Scalar};
pub use self::jit::{Jit, Options, Stats};
pub use self::kernel::Kernel;
