//! What stands before an array's elements.

use rankwise_devices::{DType, DTypeClass, Layout};

use super::Error;

const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// Elements start at a multiple of this, so that a file can be mapped.
const ALIGNMENT: usize = 64;
pub(super) const IS_BIG_ENDIAN: bool = cfg!(target_endian = "big");

/// NumPy's letter for the dtype's class, and its size, such as `f4`.
pub(super) fn code_of(dtype: DType) -> Option<String> {
    let letter = match dtype.class() {
        DTypeClass::Bool => 'b',
        DTypeClass::Signed => 'i',
        DTypeClass::Unsigned => 'u',
        DTypeClass::Float => 'f',
        _ => return None,
    };
    Some(format!("{letter}{}", dtype.size()))
}

/// How an array lies in its file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// Whether the first axis varies fastest, and not the last.
    pub fortran_order: bool,
    /// Whether an element's most significant byte comes first.
    pub big_endian: bool,
}

impl Header {
    /// For little-endian elements whose last axis varies fastest.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), fortran_order: false, big_endian: false }
    }

    pub(super) fn native(dtype: DType, shape: &[usize]) -> Self {
        Self { big_endian: IS_BIG_ENDIAN, ..Self::new(dtype, shape) }
    }

    /// The size of all elements.
    pub(super) fn bytes(&self) -> Result<usize, Error> {
        let bytes = Layout::contiguous(&self.shape)?.len().checked_mul(self.dtype.size());
        bytes.ok_or_else(|| Error::Malformed(format!("the shape {:?} is too large", self.shape)))
    }

    /// Version 1, which holds any shape that a tensor can have.
    pub(super) fn encode(&self) -> Result<Vec<u8>, Error> {
        let Self { dtype, shape, .. } = self;
        let unknown = || Error::Unsupported(format!("{dtype} can't be written as .npy"));
        let code = code_of(*dtype).ok_or_else(unknown)?;
        let order = match (dtype.size(), self.big_endian) {
            (1, _) => '|',
            (_, true) => '>',
            (_, false) => '<',
        };
        let sizes = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        let comma = if shape.len() == 1 { "," } else { "" };
        let fortran = if self.fortran_order { "True" } else { "False" };
        let text = format!(
            "{{'descr': '{order}{code}', 'fortran_order': {fortran}, 'shape': ({sizes}{comma}), }}"
        );
        let prefix = MAGIC.len() + 4;
        let len = (prefix + text.len() + 1).next_multiple_of(ALIGNMENT) - prefix;
        let text = format!("{text:0$}\n", len - 1);
        Ok([MAGIC, &[1, 0][..], &(len as u16).to_le_bytes(), text.as_bytes()].concat())
    }
}
