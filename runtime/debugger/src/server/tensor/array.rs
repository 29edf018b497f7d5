//! A tensor's elements as they were sent: row-major, little-endian and unaligned.

use rankwise_devices::{DType, Number};
use rankwise_runtime::npy;

pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Array {
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    fn number(&self, index: usize) -> Number {
        self.dtype.read(&self.bytes[index * self.dtype.size()..][..self.dtype.size()])
    }

    /// The element, if it is an integer or a bool.
    fn integer(&self, index: usize) -> Option<i128> {
        if let Number::Integer(integer) = self.number(index) { Some(integer) } else { None }
    }

    fn get(&self, index: usize) -> f64 {
        self.number(index).to_f64()
    }

    /// A `.npy` file. NumPy has no bf16, which becomes f32.
    fn to_npy(&self) -> Result<Vec<u8>, String> {
        let is_widened = self.dtype == DType::BF16;
        let mut file = Vec::new();
        npy::Writer::new(&mut file, if is_widened { DType::F32 } else { self.dtype }, &self.shape)
            .map_err(|error| error.to_string())?;
        if is_widened {
            file.extend(self.bytes.as_chunks().0.iter().flat_map(|&[low, high]| [0, 0, low, high]));
        } else {
            file.extend_from_slice(&self.bytes);
        }
        Ok(file)
    }
}

/// An array, or its difference from another.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub array: &'a Array,
    pub minus: Option<&'a Array>,
}

impl<'a> Values<'a> {
    pub fn of(array: &'a Array) -> Self {
        Self { array, minus: None }
    }

    pub fn new(array: &'a Array, minus: Option<&'a Array>) -> Result<Self, String> {
        match minus {
            Some(other) if other.shape != array.shape => {
                Err(format!("the shapes differ: {:?} and {:?}", array.shape, other.shape))
            }
            _ => Ok(Self { array, minus }),
        }
    }

    fn integer(self, index: usize) -> Option<i128> {
        Some(self.array.integer(index)? - self.minus.map_or(Some(0), |it| it.integer(index))?)
    }

    /// Two NaNs differ by 0, as do equal infinities.
    pub fn get(self, index: usize) -> f64 {
        let Some(minus) = self.minus else { return self.array.get(index) };
        if let Some(exact) = self.integer(index) {
            return exact as f64;
        }
        let (ours, theirs) = (self.array.get(index), minus.get(index));
        if ours == theirs || (ours.is_nan() && theirs.is_nan()) { 0.0 } else { ours - theirs }
    }

    /// A `.npy` file. A difference gets a type that is wide enough for it.
    pub fn to_npy(self) -> Result<Vec<u8>, String> {
        let Some(minus) = self.minus else { return self.array.to_npy() };
        let (places, mut file) = (0..self.array.len(), Vec::new());
        let integer = |at| self.integer(at).and_then(|it| i64::try_from(it).ok());
        let is_narrow = self.array.dtype.size().max(minus.dtype.size()) <= 2;
        let is_whole =
            !self.array.dtype.is_float() && places.clone().all(|at| integer(at).is_some());
        let dtype = match (is_whole, is_narrow) {
            (true, true) => DType::I32,
            (true, false) => DType::I64,
            (false, true) => DType::F32,
            (false, false) => DType::F64,
        };
        npy::Writer::new(&mut file, dtype, &self.array.shape).map_err(|error| error.to_string())?;
        let start = file.len();
        file.resize(start + places.len() * dtype.size(), 0);
        for (at, bytes) in file[start..].chunks_exact_mut(dtype.size()).enumerate() {
            dtype.write(
                self.integer(at).map_or(Number::Float(self.get(at)), Number::Integer),
                bytes,
            );
        }
        Ok(file)
    }

    /// The shortest text that tells the element from its neighbours in f32 or f64.
    pub fn text(self, index: usize) -> String {
        if let Some(integer) = self.integer(index) {
            return integer.to_string();
        }
        let value = self.get(index);
        let is_wide = self.array.dtype == DType::F64 || value.abs() > f32::MAX.into();
        match (is_wide, value.abs() >= 1e7) {
            (true, true) => format!("{value:e}"),
            (true, false) => format!("{value:?}"),
            (false, true) => format!("{:e}", value as f32),
            (false, false) => format!("{:?}", value as f32),
        }
    }

    pub fn iter(self) -> impl Iterator<Item = f64> + 'a {
        (0..self.array.len()).map(move |index| self.get(index))
    }
}
