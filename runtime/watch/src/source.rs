//! The text of the line that built a node, if the job runs where its source is.

use std::collections::HashMap;
use std::fs;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_LINE_CHARS: usize = 200;

/// Reads lines of Rust and Python sources, and each file once.
#[derive(Debug, Default)]
pub struct Sources(HashMap<String, Vec<String>>);

impl Sources {
    /// A line, counted from 1, trimmed and cut to 200 characters.
    pub fn line(&mut self, file: &str, line: u32) -> Option<String> {
        let lines = self.0.entry(file.into()).or_insert_with(|| read(file).unwrap_or_default());
        let text = lines.get((line as usize).checked_sub(1)?)?;
        Some(text.trim().chars().take(MAX_LINE_CHARS).collect())
    }
}

/// A saved graph may name any path, so only sources are opened.
fn read(file: &str) -> Option<Vec<String>> {
    let is_named = [".rs", ".py"].iter().any(|it| file.ends_with(it));
    let found = is_named.then(|| fs::metadata(file))?.ok()?;
    let is_source = found.is_file() && found.len() <= MAX_FILE_BYTES;
    let text = is_source.then(|| fs::read_to_string(file))?.ok()?;
    Some(text.lines().map(String::from).collect())
}
