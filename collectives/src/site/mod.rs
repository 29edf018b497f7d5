//! Where in the user's code a call was made, and where a rank is now.
//!
//! Every call of a group records its [`Caller`], which is one word. That becomes a [`Site`], and
//! goes to other ranks, only when somebody asks or the group fails.
//!
//! A library of your own passes on its caller's line with `#[track_caller]`, or with a `Caller`. A
//! binding for another language implements [`Interpreter`]. A peer's stack is cut to 16 KiB, and
//! control characters in it are replaced.

mod caller;
mod stack;
mod text;

use std::fmt;

pub(crate) use caller::AtomicCaller;
pub use caller::{Caller, Entered, Interpreter, set_interpreter};
use rankwise_transport::text::numbered;
pub(crate) use stack::{MAX_STACK_BYTES, stack};
pub(crate) use text::printable;

use crate::Call;

pub(crate) const MAX_FILE_BYTES: usize = 512;
pub(crate) const MAX_THROUGH_BYTES: usize = 128;

/// A file and a line. It prints as `train.py:41`, or `train.py:41, through package/io.py:7`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    file: Box<str>,
    line: u32,
    through: Box<str>,
}

impl Site {
    /// Only the last 512 bytes of `file` are kept, with U+FFFD for each control character.
    pub fn new(file: &str, line: u32) -> Self {
        Self { file: text::one_line(file, MAX_FILE_BYTES), line, through: Box::default() }
    }

    /// With the `place` in an installed package that made the call for this line. Its last 128
    /// bytes are kept.
    pub fn with_through(self, place: &str) -> Self {
        Self { through: text::one_line(place, MAX_THROUGH_BYTES), ..self }
    }

    /// That place, if there is one.
    pub fn through(&self) -> Option<&str> {
        Some(&*self.through).filter(|it| !it.is_empty())
    }

    /// The path, as the compiler or the interpreter of the rank that made the call had it.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// Counted from 1.
    pub fn line(&self) -> u32 {
        self.line
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)?;
        self.through().map_or(Ok(()), |place| write!(f, ", through {place}"))
    }
}

/// The ranks that made one call from one place.
///
/// It prints as `ranks 0-1 at train.py:41: operation 3, all_reduce(sum, f32 x 8)`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallSite {
    /// World ranks, in ascending order.
    pub ranks: Vec<usize>,
    /// What they called.
    pub call: Call,
    /// Where.
    pub site: Site,
}

impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, call, site } = self;
        write!(f, "{} at {site}: operation {}, {call}", numbered("rank", ranks), call.sequence())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_is_one_short_line() {
        assert_eq!(Site::new("a\n\x1b[2Jé.py", 3).to_string(), "a\u{fffd}\u{fffd}[2Jé.py:3");
        let long = Site::new(&format!("{}/train.py", "é".repeat(400)), 1);
        assert!(long.file().len() <= MAX_FILE_BYTES);
        assert!(long.file().starts_with("...é") && long.file().ends_with("é/train.py"));
        assert_eq!(Site::new(long.file(), 1), long);
    }
}
