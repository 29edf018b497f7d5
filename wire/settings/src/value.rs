//! What a variable holds.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Expected, parse};

/// A variable of the table. It prints as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable(pub(crate) &'static str);

impl Variable {
    /// Its name.
    pub const fn name(self) -> &'static str {
        self.0
    }

    /// As if the environment held `raw`.
    pub fn holding(self, raw: impl AsRef<OsStr>) -> Value {
        // Docker's environment files leave quotes in, and those from Windows a carriage return.
        let bare = match raw.as_ref().as_bytes().trim_ascii() {
            [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner.trim_ascii(),
            bare => bare,
        };
        Value { name: self.0, raw: (!bare.is_empty()).then(|| OsStr::from_bytes(bare).into()) }
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

/// A variable's value, without the space and quotes around it. A blank one counts as unset, and
/// every method then gives `None`.
#[derive(Clone)]
pub struct Value {
    name: &'static str,
    raw: Option<OsString>,
}

/// What a variable that takes a path says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// `0`, `false` and the like.
    Off,
    /// `1`, `true` and the like: on, in the usual place.
    Usual,
    /// This path, with `~` expanded. A folder that is called `1` is written `./1`.
    At(PathBuf),
}

impl Value {
    /// The same, but unset if it says `0`, `false` or the like.
    #[must_use]
    pub fn unless_off(self) -> Self {
        if self.switch() == Ok(Some(false)) { Self { raw: None, ..self } } else { self }
    }

    /// Whether it says `1`, `true` or the like.
    pub fn is_on(&self) -> bool {
        self.switch() == Ok(Some(true))
    }

    /// The value, with bytes that aren't UTF-8 replaced.
    pub fn text(&self) -> Option<String> {
        Some(self.os_str()?.to_string_lossy().into_owned())
    }

    /// The value's own bytes.
    pub fn os_str(&self) -> Option<&OsStr> {
        self.raw.as_deref()
    }

    /// The value as a path or a switch.
    pub fn place(&self) -> Option<Place> {
        Some(match self.switch() {
            Ok(is_on) => is_on.map(|is_on| if is_on { Place::Usual } else { Place::Off })?,
            Err(_) => Place::At(parse::expand_home(self.os_str()?)),
        })
    }

    /// The value as a [`switch`](crate::switch).
    pub fn switch(&self) -> Result<Option<bool>, Error> {
        self.convert(parse::switch)
    }

    /// The value as a [`time_limit`](crate::time_limit).
    pub fn time_limit(&self) -> Result<Option<Duration>, Error> {
        self.convert(parse::time_limit)
    }

    /// The value as a [`size`](crate::size).
    pub fn size(&self) -> Result<Option<usize>, Error> {
        self.convert(parse::size)
    }

    /// What `understand` makes of the value in lower case. `expected` ends "it must be ...".
    pub fn parse<T>(
        &self,
        expected: &'static str,
        understand: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.convert(|text| understand(&text.to_lowercase()).ok_or(Expected(expected)))
    }

    /// The error for a value that is not what is `expected`.
    pub fn refuse(&self, expected: &'static str) -> Error {
        Error { name: self.name, value: self.text().unwrap_or_default(), expected }
    }

    fn convert<T>(
        &self,
        understand: impl FnOnce(&str) -> Result<T, Expected>,
    ) -> Result<Option<T>, Error> {
        self.text().map(|text| understand(&text).map_err(|error| self.refuse(error.0))).transpose()
    }
}

/// Without the value, which may be a token.
impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Value").field("name", &self.name).finish_non_exhaustive()
    }
}

/// A variable can't be understood.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    /// The variable.
    pub name: &'static str,
    /// What it holds.
    pub value: String,
    /// What it may hold.
    pub expected: &'static str,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {:?}, but must be {}", self.name, self.value, self.expected)
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::{TOKEN, TRACE};

    #[test]
    fn space_and_quotes_are_no_part_of_a_value() {
        for raw in ["a b", " a b\r\n", "\"a b\"\r", "' a b '"] {
            assert_eq!(TOKEN.holding(raw).text().as_deref(), Some("a b"), "{raw}");
        }
        assert_eq!(["", " ", "\"\""].map(|raw| TOKEN.holding(raw).text()), [None, None, None]);
        assert_eq!(TOKEN.holding("\"a'").text().as_deref(), Some("\"a'"));
    }

    #[test]
    fn a_switch_is_never_taken_for_a_path() {
        let place = |raw: &[u8]| TRACE.holding(OsStr::from_bytes(raw)).place();
        assert_eq!(place(b""), None);
        assert_eq!(place(b"False"), Some(Place::Off));
        assert_eq!(place(b"1"), Some(Place::Usual));
        assert_eq!(place(b"./1"), Some(Place::At("./1".into())));
        assert_eq!(place(b"A\xff "), Some(Place::At(OsStr::from_bytes(b"A\xff").into())));
        assert_eq!(place(b"~/a"), Some(Place::At(std::env::home_dir().unwrap().join("a"))));
    }
}
