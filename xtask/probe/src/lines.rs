//! The lines by which a rank and xtask talk.

use std::io::{self, Write};

use anyhow::Result;

/// Prints a line in one write, so that ranks that share a pipe cannot mix theirs.
pub fn report(value: serde_json::Value) -> Result<()> {
    Ok(io::stdout().write_all(format!("{value}\n").as_bytes())?)
}

/// Waits for a line of input, and returns false if there are no more.
pub fn told_to_proceed() -> Result<bool> {
    Ok(io::stdin().read_line(&mut String::new())? > 0)
}
