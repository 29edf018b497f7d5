//! The names of devices.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// The name of a device. It prints and parses as `cpu` or `cuda:0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// The host's processors and memory.
    #[default]
    Cpu,
    /// An NVIDIA GPU, by its ordinal.
    Cuda(u32),
}

impl DeviceId {
    /// Refuses memory that the host cannot address.
    #[inline]
    pub(crate) fn require_host(self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            actual => Err(Error::WrongDevice { expected: Self::Cpu, actual }),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    /// Ignores case and surrounding space. A missing ordinal is 0.
    fn from_str(name: &str) -> Result<Self> {
        let text = name.trim().to_ascii_lowercase();
        let (kind, ordinal) = text.split_once(':').unwrap_or((&text, "0"));
        match (kind, ordinal.parse()) {
            ("cpu", Ok(0)) => Ok(Self::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            _ => Err(Error::UnknownDevice { name: name.to_owned() }),
        }
    }
}
