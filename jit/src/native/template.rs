//! Source text with gaps.

use std::borrow::Cow;
use std::fmt::{Display, Write};

use super::{Error, Result};

/// Text in which `${name}` stands for a value, and `$${` for `${`. Braces alone mean nothing, so
/// C needs no escapes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template<'a> {
    text: Cow<'a, str>,
}

impl<'a> Template<'a> {
    /// Wraps the text.
    pub fn new(text: impl Into<Cow<'a, str>>) -> Self {
        Self { text: text.into() }
    }

    /// Fills every gap, in one pass: gaps in the values stay as they are.
    ///
    /// # Errors
    /// [`Error::Template`] if a gap is not closed on its line, or has no value.
    pub fn render(&self, values: &[(&str, &dyn Display)]) -> Result<String> {
        let (mut rest, mut result) = (&*self.text, String::with_capacity(self.text.len()));
        while let Some((before, after)) = rest.split_once("${") {
            result.push_str(before);
            if before.ends_with('$') {
                result.push('{');
                rest = after;
                continue;
            }
            let refuse = |reason| {
                let line = 1 + self.text[..self.text.len() - after.len()].matches('\n').count();
                Error::Template { line, reason }
            };
            let gap = after.split_once('}').filter(|(name, _)| !name.contains('\n'));
            let (name, after_gap) = gap.ok_or_else(|| refuse("`${` is not closed".to_owned()))?;
            let found = values.iter().find(|(known, _)| *known == name.trim());
            let (_, value) = found.ok_or_else(|| refuse(format!("no value for {name:?}")))?;
            write!(result, "{value}").map_err(|_| refuse(format!("cannot print {name:?}")))?;
            rest = after_gap;
        }
        Ok(result + rest)
    }
}
