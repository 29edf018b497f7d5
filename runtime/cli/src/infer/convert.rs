//! Gives an array the type that the model takes, if that changes no value.

use std::fmt;

use anyhow::{Result, bail};
use rankwise_devices::{DType, ElementType, Tensor, bf16, f16};
use rankwise_runtime::engine::Port;

use super::hosted;

/// `first_row` is the number in its file of the tensor's first row.
pub fn exactly(tensor: Tensor, first_row: usize, port: &Port) -> Result<Tensor> {
    let (Some(from), false) =
        (tensor.element_type().dtype(), tensor.element_type() == port.element_type)
    else {
        return Ok(tensor);
    };
    let to = hosted::dtype_in_files(port.element_type);
    let nibbles = match port.element_type {
        ElementType::Quantized(quantization) => Some(quantization.kind().range()),
        _ => None,
    };
    let mut bytes = Vec::with_capacity(tensor.layout().len() * to.size());
    for (index, element) in tensor.as_ref().bytes()?.chunks_exact(from.size()).enumerate() {
        let (number, start) = (Number::read(element, from)?, bytes.len());
        number.write(&mut bytes, to)?;
        let in_range =
            nibbles.as_ref().is_none_or(|range| range.contains(&(number.integer() as _)));
        if !(Number::read(&bytes[start..], to)?.equals(number) && in_range) {
            let mut place = coordinates(index, tensor.shape());
            place.iter_mut().take(1).for_each(|row| *row += first_row);
            let kind = if nibbles.is_some() { "4 bits".into() } else { to.to_string() };
            bail!(
                "its element {place:?} is {number}, which does not fit {kind} exactly, as the input \
                 {:?} needs. To round it, save the array with `astype`",
                port.name
            );
        }
    }
    if nibbles.is_some() {
        let pack = |pair: &[u8]| pair[0] & 15 | pair.get(1).map_or(0, |high| high << 4);
        bytes = bytes.chunks(2).map(pack).collect();
    }
    Ok(Tensor::from_bytes(tensor.device(), port.element_type, tensor.shape(), &bytes)?)
}

fn coordinates(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut found = shape.to_vec();
    for axis in found.iter_mut().rev() {
        (*axis, index) = (index % *axis, index / *axis);
    }
    found
}

/// Holds an element of any dtype exactly.
#[derive(Clone, Copy, Debug)]
enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    fn read(bytes: &[u8], dtype: DType) -> Result<Self> {
        macro_rules! read {
            ($type:ty) => {
                <$type>::from_ne_bytes(std::array::from_fn(|at| bytes[at])).into()
            };
        }
        Ok(match dtype {
            DType::Bool => Self::Integer((bytes[0] != 0).into()),
            DType::I8 => Self::Integer(read!(i8)),
            DType::I16 => Self::Integer(read!(i16)),
            DType::I32 => Self::Integer(read!(i32)),
            DType::I64 => Self::Integer(read!(i64)),
            DType::U8 => Self::Integer(read!(u8)),
            DType::U16 => Self::Integer(read!(u16)),
            DType::U32 => Self::Integer(read!(u32)),
            DType::U64 => Self::Integer(read!(u64)),
            DType::F16 => Self::Float(read!(f16)),
            DType::BF16 => Self::Float(read!(bf16)),
            DType::F32 => Self::Float(read!(f32)),
            DType::F64 => Self::Float(read!(f64)),
            other => bail!("{other} cannot be converted"),
        })
    }

    /// Rounds or wraps as need be.
    fn write(self, bytes: &mut Vec<u8>, dtype: DType) -> Result<()> {
        match dtype {
            DType::Bool => bytes.push((self.integer() != 0).into()),
            DType::I8 | DType::U8 => bytes.push(self.integer() as u8),
            DType::I16 | DType::U16 => bytes.extend((self.integer() as u16).to_ne_bytes()),
            DType::I32 | DType::U32 => bytes.extend((self.integer() as u32).to_ne_bytes()),
            DType::I64 | DType::U64 => bytes.extend((self.integer() as u64).to_ne_bytes()),
            DType::F16 => bytes.extend(f16::from_f64(self.float()).to_ne_bytes()),
            DType::BF16 => bytes.extend(bf16::from_f64(self.float()).to_ne_bytes()),
            DType::F32 => bytes.extend((self.float() as f32).to_ne_bytes()),
            DType::F64 => bytes.extend(self.float().to_ne_bytes()),
            other => bail!("nothing can be converted to {other}"),
        }
        Ok(())
    }

    fn integer(self) -> i128 {
        match self {
            Self::Integer(it) => it,
            Self::Float(it) => it as i128,
        }
    }

    fn float(self) -> f64 {
        match self {
            // The same, but without a call into the compiler's library.
            Self::Integer(it) => i64::try_from(it).map_or_else(|_| it as f64, |it| it as f64),
            Self::Float(it) => it,
        }
    }

    fn equals(self, other: Self) -> bool {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
            _ => self.float() == other.float() && self.integer() == other.integer(),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(it) => write!(f, "{it}"),
            Self::Float(it) => write!(f, "{it:?}"),
        }
    }
}
