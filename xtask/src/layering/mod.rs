//! Dependencies run one way: between the crates, and between the modules of each.

mod crates;
mod imports;

use std::path::Path;

use anyhow::{Result, ensure};

/// Fails with every breach in the workspace at `root`.
pub fn check(root: &Path) -> Result<()> {
    crates::check(root)?;
    check_imports(root, &[])
}

/// Fails with every breach inside the crates in `folders`, or in all of them if none is named.
pub fn check_imports(root: &Path, folders: &[String]) -> Result<()> {
    let mut folders: Vec<&str> = folders.iter().map(String::as_str).collect();
    if folders.is_empty() {
        folders = crates::folders().collect();
    }
    let mut breaches = Vec::new();
    for folder in folders {
        breaches.extend(imports::breaches(root, folder)?);
    }
    ensure!(breaches.is_empty(), "the rules for imports are broken:\n{}", breaches.join("\n"));
    Ok(())
}
