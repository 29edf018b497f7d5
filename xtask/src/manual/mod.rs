//! The manual as data: its pages, their examples, and the check of their links.

mod examples;
#[cfg(test)]
mod links;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

pub use self::examples::{Example, Shown, examples};
use crate::shell::root;

/// README.md and every page in `docs`.
pub fn pages() -> Result<Vec<PathBuf>> {
    let mut pages = vec![root().join("README.md")];
    for entry in fs::read_dir(root().join("docs"))? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.extension().is_some_and(|it| it == "md"));
    pages.sort();
    Ok(pages)
}
