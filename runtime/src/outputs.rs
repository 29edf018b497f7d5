//! The outputs of a function or a model.

use std::ops::Index;
use std::sync::Arc;

use crate::error::choices;
use crate::{Error, Result};

/// Outputs in their declared order, which can also be taken by name.
///
/// Indexing panics on an unknown name or position, and [`get`](Self::get) does not.
#[derive(Clone, Debug)]
pub struct Outputs<T> {
    names: Arc<[String]>,
    items: Vec<T>,
}

impl<T> Outputs<T> {
    pub(crate) fn new(names: Arc<[String]>, items: Vec<T>) -> Self {
        Self { names, items }
    }

    /// The output with this name.
    pub fn get(&self, name: &str) -> Result<&T> {
        self.iter().find(|(known, _)| *known == name).map(|(_, item)| item).ok_or_else(|| {
            let known = choices(self.names.iter());
            Error::Argument(format!("no output is named {name:?}; there are: {known}"))
        })
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.names.iter().map(String::as_str).zip(&self.items)
    }

    /// The outputs without their names.
    pub fn into_vec(self) -> Vec<T> {
        self.items
    }
}

impl<T> Index<usize> for Outputs<T> {
    type Output = T;

    fn index(&self, position: usize) -> &T {
        &self.items[position]
    }
}

impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &str) -> &T {
        match self.get(name) {
            Ok(item) => item,
            Err(error) => panic!("{error}"),
        }
    }
}
