//! Keeps a graph's first values from being taken for the ones that a session has trained.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Node;
use super::definition::Definition;
use crate::error::choices;
use crate::{Error, Result};

/// The names of the parameters that a session has changed. A graph shares it with its sessions.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outdated(Arc<Mutex<BTreeSet<String>>>);

impl Outdated {
    fn names(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add<'a>(&self, parameters: impl IntoIterator<Item = &'a Node>) {
        self.names().extend(parameters.into_iter().map(Node::name));
    }

    /// Fails if `graph` has one of them. `instead` is the call that takes the session's values.
    pub fn check(&self, graph: &Definition, instead: &str) -> Result<()> {
        let names = self.names();
        let mut outdated = names.iter().filter(|name| graph.find(name).is_some()).peekable();
        if outdated.peek().is_none() {
            return Ok(());
        }
        Err(Error::Argument(format!(
            "the graph holds only first values, and a session has changed these parameters since: {}; use {instead} for the session's values, or graph.untrained() for the first ones",
            choices(outdated)
        )))
    }
}
