//! Between `f32` and quantised tensors.

use crate::{DType, ElementType, Error, Quantization, Result, Tensor};

impl Tensor {
    /// A contiguous copy of an `f32` tensor, with [`Quantization::quantize`] applied.
    ///
    /// # Errors
    /// If the elements are not `f32`s in host memory, or memory runs out.
    pub fn quantize(&self, quantization: Quantization) -> Result<Tensor> {
        self.as_ref().require_dtype(DType::F32)?;
        let source = self.contiguous()?;
        let values = source.as_ref().as_slice::<f32>()?;
        let mut result = Tensor::for_overwrite(self.device(), quantization, self.shape())?;
        let mut target = result.as_mut()?;
        let bytes = target.bytes_mut()?.iter_mut();
        let encode = |value: &f32| quantization.quantize(*value) as u8;
        if quantization.kind().bits() == 8 {
            bytes.zip(values).for_each(|(byte, value)| *byte = encode(value));
        } else {
            for (byte, pair) in bytes.zip(values.chunks(2)) {
                *byte = encode(&pair[0]) & 15 | pair.get(1).map_or(0, encode) << 4;
            }
        }
        Ok(result)
    }

    /// The numbers that a quantised tensor stands for, as a contiguous `f32` tensor.
    ///
    /// # Errors
    /// If the elements are not quantised or not in host memory, or memory runs out.
    pub fn dequantize(&self) -> Result<Tensor> {
        let quantization = match self.element_type() {
            ElementType::Quantized(quantization) => quantization,
            ElementType::Plain(actual) => return Err(Error::NotQuantized { actual }),
        };
        let source = self.contiguous()?;
        let bytes = source.as_ref().bytes()?;
        let mut result = Tensor::for_overwrite(self.device(), DType::F32, self.shape())?;
        let values = result.as_mut()?.into_slice::<f32>()?.iter_mut();
        let decode = |stored| quantization.dequantize(quantization.kind().decode(stored));
        if quantization.kind().bits() == 8 {
            values.zip(bytes).for_each(|(value, &byte)| *value = decode(byte));
        } else {
            let halves = bytes.iter().flat_map(|&byte| [byte, byte >> 4]);
            values.zip(halves).for_each(|(value, half)| *value = decode(half));
        }
        Ok(result)
    }
}
