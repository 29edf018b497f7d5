//! ONNX's numbers for element types, which ONNX Runtime shares, and its names for axes.

use rankwise_devices::{DType, ElementType, Quantization, QuantizedKind};
use rankwise_runtime::engine::Dimension;

const PLAIN: [(u32, DType); 13] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
];
const PACKED: [(u32, QuantizedKind); 2] = [(21, QuantizedKind::U4), (22, QuantizedKind::I4)];

/// ONNX keeps scales in the graph, so a 4-bit type comes back as the bare integers.
pub(crate) fn element_type(code: u32) -> Option<ElementType> {
    let plain = PLAIN.iter().find(|row| row.0 == code).map(|row| row.1.into());
    plain.or_else(|| {
        let kind = PACKED.iter().find(|row| row.0 == code)?.1;
        Some(Quantization::new(kind, 1.0, 0).ok()?.into())
    })
}

pub(crate) fn code(element_type: ElementType) -> Option<u32> {
    match (element_type.stored_as(), element_type) {
        (Some(dtype), _) => PLAIN.iter().find(|row| row.1 == dtype).map(|row| row.0),
        (None, ElementType::Quantized(quantization)) => {
            PACKED.iter().find(|row| row.1 == quantization.kind()).map(|row| row.0)
        }
        _ => None,
    }
}

/// What a type is that [`element_type`] doesn't know.
pub(crate) fn describe_foreign(code: u32) -> String {
    match code {
        8 => "a tensor of strings".into(),
        14 | 15 => "a tensor of complex numbers".into(),
        17..=20 | 24 => "a tensor of 8-bit floats".into(),
        23 => "a tensor of 4-bit floats".into(),
        25 | 26 => "a tensor of 2-bit integers".into(),
        _ => format!("a tensor of ONNX's type {code}"),
    }
}

/// Some exporters give all unknown axes one placeholder for a name, which doesn't make them equal.
pub(crate) fn dimension(size: i64, name: &str) -> Dimension {
    match (usize::try_from(size), name) {
        (Ok(size), _) => Dimension::Fixed(size),
        (_, "" | "?" | "-1" | "None") => Dimension::Unknown,
        _ => Dimension::Named(name.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_maps_both_ways() {
        for (_, dtype) in PLAIN {
            assert_eq!(code(dtype.into()).and_then(element_type), Some(dtype.into()));
        }
        let quantized = |kind| ElementType::from(Quantization::new(kind, 0.5, 1).unwrap());
        let codes = Vec::from_iter(QuantizedKind::ALL.iter().copied().map(quantized).map(code));
        assert_eq!(codes, [3, 2, 22, 21].map(Some));
        assert_eq!([21, 22].map(|it| element_type(it).and_then(code)), [Some(21), Some(22)]);
    }
}
