#![doc = include_str!("../README.md")]

mod engine;
mod file;
mod model;
mod options;
#[allow(unsafe_code)]
mod ort;
mod rows;
mod search;
mod types;

pub use model::{OnnxFormat, OnnxModel};
pub use options::Options;
pub use ort::Runtime;
use rankwise_runtime::engine::EngineError;
pub use rows::Rows;

type Result<T, E = EngineError> = std::result::Result<T, E>;
