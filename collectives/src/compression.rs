//! The lossy forms in which a sum can cross the network, by name.

use std::fmt;
use std::str::FromStr;

/// How values are shortened between hosts. It prints and parses in lower case, such as `int8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// 16-bit floats with the range of `f32`. They take half the bytes of `f32`.
    Bf16,
    /// 8-bit integers, in blocks of 128 that share an `f32` scale. They take 1/3.88 of the bytes of
    /// `f32`. Try this form first.
    Int8,
    /// 4-bit integers, in blocks of 128 that share an `f32` scale. They take 1/7.53 of the bytes of
    /// `f32`.
    Int4,
}

impl Compression {
    /// Every form.
    pub const ALL: &[Compression] = &[Self::Bf16, Self::Int8, Self::Int4];

    /// The most that one rounding changes a value, as a fraction of the largest finite magnitude
    /// among the 128 values of its block. For `Bf16`, as a fraction of the value itself.
    pub fn rounding_error(self) -> f32 {
        // A block with a NaN or an infinity has one level fewer.
        match self {
            Self::Bf16 => 1.0 / 256.0,
            Self::Int8 => 0.5 / 126.0,
            Self::Int4 => 0.5 / 6.0,
        }
    }

    fn names() -> String {
        Vec::from_iter(Self::ALL.iter().map(|it| it.name())).join(", ")
    }

    fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Compression {
    type Err = UnknownCompression;

    fn from_str(name: &str) -> Result<Self, UnknownCompression> {
        let found =
            Self::ALL.iter().copied().find(|it| it.name().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| UnknownCompression(name.to_owned()))
    }
}

/// The text is not the name of a [`Compression`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown compression {0:?}; expected one of {names}", names = Compression::names())]
pub struct UnknownCompression(String);

/// What a compressed call has beyond the exact one.
#[derive(Debug)]
pub(crate) struct Lossy<'a> {
    pub(crate) compression: Compression,
    pub(crate) residual: Option<&'a mut [f32]>,
}
