//! Ranks and ports that have been checked against their range.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A rank known to be below the size of its group. It travels as a `u32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(u32);

impl Rank {
    /// Checks that `rank` is below `size` and fits a `u32`.
    pub fn new(rank: u64, size: usize) -> Result<Self, Error> {
        match u32::try_from(rank) {
            Ok(narrow) if rank < size as u64 => Ok(Self(narrow)),
            _ => Err(Error::RankOutOfRange { rank, size }),
        }
    }

    /// The number as it is sent.
    pub fn get(self) -> u32 {
        self.0
    }

    /// The number as an index into a table of the group.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A TCP port. It travels as a `u16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Port(u16);

impl Port {
    /// The number. A listener given 0 picks a free port.
    pub fn get(self) -> u16 {
        self.0
    }
}

impl From<u16> for Port {
    fn from(port: u16) -> Self {
        Self(port)
    }
}

impl TryFrom<i64> for Port {
    type Error = Error;

    fn try_from(port: i64) -> Result<Self, Error> {
        u16::try_from(port).map(Self).map_err(|_| Error::BadPort(port.to_string()))
    }
}

/// Parses a decimal number, ignoring white space around it.
impl FromStr for Port {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.trim().parse().map(Self).map_err(|_| Error::BadPort(text.to_owned()))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
