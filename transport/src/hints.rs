//! What was seen during a wait, and may explain why it does not end.

use std::sync::{Arc, Mutex};

use crate::lock;

/// Strangers can cause hints, so there is a limit.
const HINT_LIMIT: usize = 8;

/// A list that all its clones add to.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hints(Arc<Mutex<Vec<String>>>);

impl Hints {
    pub(crate) fn add(&self, hint: String) {
        let mut hints = lock(&self.0);
        if hints.len() < HINT_LIMIT && !hints.contains(&hint) {
            hints.push(hint);
        }
    }

    /// `first`, unless it is empty, and then the hints.
    pub(crate) fn after(&self, first: &str) -> String {
        let hints = lock(&self.0);
        let parts = [first].into_iter().chain(hints.iter().map(String::as_str));
        Vec::from_iter(parts.filter(|part| !part.is_empty())).join("; ")
    }
}
