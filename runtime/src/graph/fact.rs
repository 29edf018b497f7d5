//! The type, shape and device of a value.

use std::fmt;

use rankwise_devices::{DType, DeviceId, ElementType, Tensor};
use serde::{Deserialize, Serialize};

use crate::codec;
use crate::engine::{Dimension, ShapeText};

/// What is known of a value before a run. It prints as `f32[batch, 4]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fact {
    /// The type of its elements.
    #[serde(rename = "type", with = "codec::element_type")]
    pub element_type: ElementType,
    /// `None` if even the rank is unknown, which only an engine's output can cause.
    #[serde(with = "codec::shape")]
    pub shape: Option<Vec<Dimension>>,
    /// Where it lives.
    #[serde(with = "codec::text")]
    pub device: DeviceId,
}

impl Fact {
    pub(crate) fn fixed(element_type: ElementType, shape: &[usize], device: DeviceId) -> Self {
        Self { element_type, shape: Some(shape.iter().map(|&size| size.into()).collect()), device }
    }

    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self::fixed(tensor.element_type(), tensor.shape(), tensor.device().id())
    }

    /// The shape, if all of it is fixed.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.as_ref()?.iter().map(Dimension::fixed).collect()
    }

    /// The number of axes, if it is known.
    pub fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(Vec::len)
    }

    /// The dtype, which a quantised value lacks.
    pub(crate) fn dtype(&self) -> Result<DType, String> {
        match self.element_type {
            ElementType::Plain(dtype) => Ok(dtype),
            _ => Err(format!("{self} is quantised; dequantize it first")),
        }
    }

    pub(crate) fn is_float(&self) -> bool {
        self.dtype().is_ok_and(DType::is_float)
    }

    /// Whether the two have one shape in every run.
    pub(crate) fn has_shape_of(&self, other: &Self) -> bool {
        self.shape == other.shape
            && self.shape.as_ref().is_some_and(|shape| !shape.contains(&Dimension::Unknown))
    }
}

impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.element_type, ShapeText(self.shape.as_deref()))
    }
}
