//! Names that no other thread, process or host has.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};

/// A C identifier that starts with `prefix`, and that no other call returns in any process.
/// Characters that an identifier cannot have become `_`.
///
/// Source that contains such a name never hits a [`Cache`](super::Cache), and does not need one:
/// each library's symbols are private to it.
pub fn unique_name(prefix: &str) -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let count = NEXT.fetch_add(1, Ordering::Relaxed);
    // A forked child inherits the random keys, but not the process id.
    let random = RandomState::new().hash_one(std::process::id());
    let lead = if prefix.starts_with(|first: char| first.is_ascii_alphabetic()) { "" } else { "k" };
    let prefix = prefix.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    format!("{lead}{prefix}_{random:016x}_{count}")
}
