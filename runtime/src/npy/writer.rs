//! Writing an array from its first element to its last.

use std::io::Write;

use rankwise_devices::{DType, Device, TensorRef};

use super::{Error, Header};

/// Writes an array whose shape is known, in as many pieces as suit the caller.
#[derive(Debug)]
pub struct Writer<W> {
    sink: W,
    dtype: DType,
    missing: usize,
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    ///
    /// # Errors
    /// For `bf16`, which NumPy lacks, or if writing fails.
    pub fn new(mut sink: W, dtype: DType, shape: &[usize]) -> Result<Self, Error> {
        let header = Header::native(dtype, shape);
        let missing = header.bytes()? / dtype.size();
        sink.write_all(&header.encode()?)?;
        Ok(Self { sink, dtype, missing })
    }

    /// Appends the tensor's elements in row-major order, whatever its shape and strides.
    ///
    /// # Errors
    /// If it has another dtype or too many elements, or if writing fails.
    pub fn write(&mut self, tensor: TensorRef<'_>) -> Result<(), Error> {
        let (given, len) = (tensor.element_type(), tensor.layout().len());
        if given != self.dtype.into() || len > self.missing {
            let Self { dtype, missing, .. } = self;
            return Err(Error::Argument(format!(
                "the array lacks {missing} x {dtype}, not {len} x {given}"
            )));
        }
        match tensor.bytes() {
            Ok(bytes) => self.sink.write_all(bytes)?,
            Err(_) => self.sink.write_all(tensor.to_tensor(&Device::cpu())?.as_ref().bytes()?)?,
        }
        self.missing -= len;
        Ok(())
    }

    /// Flushes the sink and gives it back.
    ///
    /// # Errors
    /// If elements are missing, or writing fails.
    pub fn finish(mut self) -> Result<W, Error> {
        if self.missing > 0 {
            return Err(Error::Argument(format!(
                "the array still lacks {} elements",
                self.missing
            )));
        }
        self.sink.flush()?;
        Ok(self.sink)
    }
}
