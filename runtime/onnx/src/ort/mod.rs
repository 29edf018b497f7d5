//! ONNX Runtime's C interface, made safe. All of the crate's `unsafe` is here.

mod allocator;
mod api;
mod cuda;
mod runtime;
mod session;
mod telemetry;
mod value;

pub use runtime::Runtime;
pub(crate) use session::{Session, Source};
