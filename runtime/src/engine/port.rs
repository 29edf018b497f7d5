//! A model's inputs and outputs, as they are declared.

use std::fmt;
use std::ops::RangeFull;

use rankwise_devices::ElementType;

/// The size of one axis, as far as it is known before a run.
///
/// It converts from a number, from a name, and from `..`, which is unknown.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dimension {
    /// Always this size.
    Fixed(usize),
    /// Any size, but the same wherever the name stands.
    Named(String),
    /// Any size.
    Unknown,
}

impl Dimension {
    /// The size, if it is fixed.
    pub fn fixed(&self) -> Option<usize> {
        match *self {
            Self::Fixed(size) => Some(size),
            _ => None,
        }
    }
}

impl From<usize> for Dimension {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Dimension {
    fn from(name: &str) -> Self {
        Self::Named(name.to_owned())
    }
}

impl From<RangeFull> for Dimension {
    fn from(_: RangeFull) -> Self {
        Self::Unknown
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Unknown => f.write_str("?"),
        }
    }
}

/// One input or output of a model. It prints as `x: f32[batch, 4]`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Port {
    /// Its name in the model.
    pub name: String,
    /// Of a quantised type only the kind counts, unless the model [fixes the scale](Self::fixes_scale).
    pub element_type: ElementType,
    /// `None` if even the rank is unknown.
    pub shape: Option<Vec<Dimension>>,
    /// Whether the model computes with the scale and zero point of `element_type`, so that a
    /// quantised value with others is refused. [`new`](Self::new) gives `false`.
    pub fixes_scale: bool,
}

impl Port {
    /// A port with these fields.
    pub fn new(
        name: impl Into<String>,
        element_type: impl Into<ElementType>,
        shape: Option<Vec<Dimension>>,
    ) -> Self {
        Self { name: name.into(), element_type: element_type.into(), shape, fixes_scale: false }
    }

    /// Whether the model and a value of this type take the same integers for different numbers.
    pub(crate) fn misreads(&self, element_type: ElementType) -> bool {
        let are_quantized = self.element_type.dtype().is_none() && element_type.dtype().is_none();
        self.fixes_scale && are_quantized && self.element_type != element_type
    }

    /// Whether a tensor of this type is stored as the port's is.
    ///
    /// A quantised tensor fits a port of its kind, whatever its scale. For 8 bits, quantised and
    /// plain integers stand in for each other, as many formats keep the scale apart from the data.
    pub fn accepts(&self, element_type: ElementType) -> bool {
        let storage = |of: ElementType| match (of, of.stored_as()) {
            (ElementType::Quantized(packed), None) => Err(packed.kind()),
            (_, dtype) => Ok(dtype),
        };
        storage(self.element_type) == storage(element_type)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{}", self.name, self.element_type, ShapeText(self.shape.as_deref()))
    }
}

/// Prints as `[batch, 4]`, or as `[...]` if the rank is unknown.
pub(crate) struct ShapeText<'a>(pub Option<&'a [Dimension]>);

impl fmt::Display for ShapeText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(shape) = self.0 else { return f.write_str("[...]") };
        write!(f, "[{}]", shape.iter().map(Dimension::to_string).collect::<Vec<_>>().join(", "))
    }
}
