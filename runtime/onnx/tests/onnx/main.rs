//! What is ignored here needs ONNX Runtime, and runs in `cargo xtask interop onnx`.

mod build;
mod cases;
mod cuda;
mod engine;
mod files;
mod operator;
mod rows;

use std::sync::Arc;

use rankwise_devices::{Device, Tensor, TrackingAllocator};
use rankwise_onnx::{OnnxModel, Options};

fn load(parts: &[Vec<u8>]) -> OnnxModel {
    OnnxModel::from_bytes(build::model(parts), &Options::default()).unwrap()
}

fn tracked() -> (Device, Arc<TrackingAllocator>) {
    let allocator = Arc::new(TrackingAllocator::new(Device::cpu().allocator().clone()));
    (Device::cpu().with_allocator(allocator.clone()).unwrap(), allocator)
}

fn floats(values: &[f32], shape: &[usize]) -> Tensor {
    Tensor::from_slice(&Device::cpu(), values, shape).unwrap()
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl std::fmt::Display>, words: &str) {
    let Err(error) = result else { panic!("it succeeded, and did not say {words:?}") };
    assert!(error.to_string().contains(words), "{error}");
}
