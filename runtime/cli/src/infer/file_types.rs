//! The dtypes in which files hold a model's inputs and outputs.

use rankwise_devices::{DType, ElementType, QuantizedKind};

/// The nearest that a file can hold. No file has 4-bit integers, so they come as bytes.
pub fn dtype_in_files(element_type: ElementType) -> DType {
    match element_type {
        ElementType::Quantized(it) if it.kind() == QuantizedKind::I4 => DType::I8,
        other => other.stored_as().unwrap_or(DType::U8),
    }
}

/// What an output file holds. NumPy has no bf16, and f32 holds it exactly.
pub fn dtype_written(element_type: ElementType) -> DType {
    Some(dtype_in_files(element_type)).filter(|&it| it != DType::BF16).unwrap_or(DType::F32)
}
