//! The version that starts each of our entries in a file's metadata.

use crate::{Error, Result};

/// What follows the version in a value of the metadata, if this release reads that version.
pub fn after_version(value: &str, latest: u32) -> Result<&str> {
    let (found, rest) = value.split_once(' ').unwrap_or((value, ""));
    if (1..=latest).any(|version| found == version.to_string()) {
        return Ok(rest);
    }
    let known = if latest == 1 { "1".into() } else { format!("1 to {latest}") };
    Err(Error::Format(format!("it has version {found:.20}; this release reads {known}")))
}
