//! What can go wrong in building a program or calling its kernel.

use rankwise_devices::{DType, DeviceId, ElementType};

use crate::{Op, Reduction, Scalar};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program was refused, or a kernel could not be made or called.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    #[error("there is no operation named {name:?}")]
    UnknownOp { name: String },
    #[error("{op} takes {} operands, but got {found}", op.arity())]
    Arity { op: Op, found: usize },
    #[error("{op} takes {expected}, but got {}", list(found))]
    Operands { op: Op, expected: &'static str, found: Vec<DType> },
    #[error("there is no {reduction} of {dtype}; cast it first")]
    Reduction { reduction: Reduction, dtype: DType },
    #[error("kernels do not compute in {dtype}")]
    UnsupportedDType { dtype: DType },
    #[error("{dtype} can't hold {value}")]
    Unrepresentable { value: Scalar, dtype: DType },
    #[error("{what} {index} is used both as {first} and as {second}")]
    TwoTypes { what: &'static str, index: usize, first: DType, second: DType },
    #[error("input {index} is updated twice")]
    UpdatedTwice { index: usize },
    #[error("a program needs an output or an update")]
    NoOutput,
    #[error("a program has at most {limit} {what}")]
    TooLarge { what: &'static str, limit: usize },
    #[error("wrong number of {what}: the kernel takes {expected}, but got {found}")]
    Count { what: &'static str, expected: usize, found: usize },
    #[error("{what} {index} must be {expected}, but is {found}")]
    WrongType { what: &'static str, index: usize, expected: DType, found: ElementType },
    #[error("{what} {index} is on {found}, but the call runs on {expected}")]
    WrongDevice { what: &'static str, index: usize, expected: DeviceId, found: DeviceId },
    #[error("input {index} has shape {shape:?}, which doesn't broadcast with {others:?}")]
    Broadcast { index: usize, shape: Vec<usize>, others: Vec<usize> },
    #[error("the inputs broadcast to {shape:?}, which is more than a tensor can hold")]
    ShapeTooLarge { shape: Vec<usize> },
    #[error("output {index} must have shape {expected:?}, but has {found:?}")]
    OutputShape { index: usize, expected: Vec<usize>, found: Vec<usize> },
    #[error("shape {shape:?} has no axis {axis}")]
    Axis { axis: isize, shape: Vec<usize> },
    #[error("axis {axis} of shape {shape:?} is empty, so it has no maximum or minimum")]
    EmptyAxis { axis: isize, shape: Vec<usize> },
    #[error("out of memory: a kernel needs {bytes} bytes of scratch space")]
    OutOfMemory { bytes: usize },
    #[error("the number of threads is {found}, but must be from 1 to {limit}")]
    Threads { found: usize, limit: usize },
    #[error("a kernel on a GPU has at most {limit} {what}, but this one needs {needed}")]
    TooLargeForGpu { what: &'static str, limit: usize, needed: usize },
    #[error("NVRTC failed for {architecture} ({reason}):\n{log}")]
    Nvrtc { architecture: String, reason: String, log: String },
    #[error("the module has no kernel {name:?}; it must be extern \"C\" __global__")]
    NoFunction { name: String },
    #[error(transparent)]
    Device(#[from] rankwise_devices::Error),
    #[error(transparent)]
    Native(#[from] crate::native::Error),
}

/// The message, since `unwrap` and `main` show errors this way.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

fn list(dtypes: &[DType]) -> String {
    Vec::from_iter(dtypes.iter().map(DType::to_string)).join(", ")
}
