//! What was seen during a wait, and may explain why it does not end.

use std::sync::{Arc, Mutex};

use crate::lock;

/// Strangers can cause clues, so there is a limit.
const CLUE_LIMIT: usize = 8;

/// A list that all its clones add to.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clues(Arc<Mutex<Vec<String>>>);

impl Clues {
    pub(crate) fn add(&self, clue: String) {
        let mut clues = lock(&self.0);
        if clues.len() < CLUE_LIMIT && !clues.contains(&clue) {
            clues.push(clue);
        }
    }

    /// `first`, unless it is empty, and then the clues.
    pub(crate) fn after(&self, first: &str) -> String {
        let clues = lock(&self.0);
        let parts = [first].into_iter().chain(clues.iter().map(String::as_str));
        Vec::from_iter(parts.filter(|part| !part.is_empty())).join("; ")
    }
}
