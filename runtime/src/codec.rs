//! How floats and other crates' types stand in a saved graph. Each module serves `#[serde(with)]`.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An `f64` that compares and hashes by its bits, and is saved as text, so that NaN survives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Real(u64);

impl Real {
    pub fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl From<Real> for String {
    fn from(real: Real) -> Self {
        format!("{:?}", real.get())
    }
}

impl TryFrom<String> for Real {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self::new)
    }
}

/// By its stable name.
pub mod text {
    use std::fmt::Display;
    use std::str::FromStr;

    use super::*;

    pub fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub fn deserialize<'a, D: Deserializer<'a>, T: FromStr<Err: Display>>(
        from: D,
    ) -> Result<T, D::Error> {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}

/// `"f32"`, or `{"kind": "i8", "scale": "0.5", "zero_point": 0}`.
pub mod element_type {
    use rankwise_devices::{DType, ElementType, Quantization, QuantizedKind};
    use serde::ser::Error as _;

    use super::*;

    const KINDS: [(&str, QuantizedKind); 4] = [
        ("i8", QuantizedKind::I8),
        ("u8", QuantizedKind::U8),
        ("i4", QuantizedKind::I4),
        ("u4", QuantizedKind::U4),
    ];

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Record {
        Plain(#[serde(with = "text")] DType),
        Quantized { kind: String, scale: Real, zero_point: i32 },
    }

    pub fn serialize<S: Serializer>(value: &ElementType, to: S) -> Result<S::Ok, S::Error> {
        let record = match *value {
            ElementType::Plain(dtype) => Some(Record::Plain(dtype)),
            ElementType::Quantized(it) => {
                let (scale, zero_point) = (Real::new(it.scale().into()), it.zero_point());
                let name = KINDS.iter().find(|(_, kind)| *kind == it.kind());
                name.map(|(name, _)| Record::Quantized {
                    kind: name.to_string(),
                    scale,
                    zero_point,
                })
            }
            _ => None,
        };
        record.ok_or_else(|| S::Error::custom(format!("{value} can't be saved")))?.serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<ElementType, D::Error> {
        match Record::deserialize(from)? {
            Record::Plain(dtype) => Ok(dtype.into()),
            Record::Quantized { kind, scale, zero_point } => {
                let known = KINDS.iter().find(|(name, _)| *name == kind);
                let (_, kind) =
                    known.ok_or_else(|| D::Error::custom(format!("no kind {kind:?}")))?;
                let quantization = Quantization::new(*kind, scale.get() as f32, zero_point);
                quantization.map(Into::into).map_err(D::Error::custom)
            }
        }
    }
}

pub mod element_types {
    use rankwise_devices::ElementType;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct One(#[serde(with = "element_type")] ElementType);

    pub fn serialize<S: Serializer>(types: &[ElementType], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(types.iter().copied().map(One))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<ElementType>, D::Error> {
        Ok(Vec::<One>::deserialize(from)?.into_iter().map(|one| one.0).collect())
    }
}

/// `["batch", 4, null]`.
pub mod shape {
    use super::*;
    use crate::Dimension;

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Size {
        Fixed(usize),
        Named(String),
        Unknown,
    }

    type Shape = Option<Vec<Dimension>>;

    pub fn serialize<S: Serializer>(shape: &Shape, to: S) -> Result<S::Ok, S::Error> {
        let size = |size: &Dimension| match size.clone() {
            Dimension::Fixed(size) => Size::Fixed(size),
            Dimension::Named(name) => Size::Named(name),
            Dimension::Unknown => Size::Unknown,
        };
        shape.as_ref().map(|shape| Vec::from_iter(shape.iter().map(size))).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Shape, D::Error> {
        let size = |size| match size {
            Size::Fixed(size) => Dimension::Fixed(size),
            Size::Named(name) => Dimension::Named(name),
            Size::Unknown => Dimension::Unknown,
        };
        Ok(Option::<Vec<Size>>::deserialize(from)?.map(|it| it.into_iter().map(size).collect()))
    }
}

/// `"sum"`, or for a scaled sum the scale, as in `"0.25"`.
pub mod reduce_op {
    use rankwise_collectives::ReduceOp::{self, *};

    use super::*;

    const NAMES: [(&str, ReduceOp); 8] = [
        ("sum", Sum),
        ("avg", Avg),
        ("product", Product),
        ("min", Min),
        ("max", Max),
        ("and", And),
        ("or", Or),
        ("xor", Xor),
    ];

    pub fn serialize<S: Serializer>(op: &ReduceOp, to: S) -> Result<S::Ok, S::Error> {
        match (op, NAMES.iter().find(|(_, known)| known == op)) {
            (ScaledSum(scale), _) => Real::new(*scale).serialize(to),
            (_, Some((name, _))) => name.serialize(to),
            _ => Err(serde::ser::Error::custom(format!("{op} can't be saved"))),
        }
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<ReduceOp, D::Error> {
        let text = String::deserialize(from)?;
        let named = NAMES.iter().find(|(name, _)| *name == text).map(|&(_, op)| op);
        let op = named.or_else(|| text.parse().ok().map(ScaledSum));
        op.ok_or_else(|| D::Error::custom(format!("no reduction is named {text:?}")))
    }
}
