//! Why native code could not be built or loaded.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use super::Language;

/// A result with this module's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why native code could not be built or loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no compiler, or not the one that was named.
    #[error("no {language} compiler: {reason}")]
    NoCompiler {
        /// The language that needs one.
        language: Language,
        /// What was looked for.
        reason: String,
    },
    /// The compiler or linker reported failure.
    #[error("`{command}` failed ({status}):\n{output}")]
    Compile {
        /// The command, quoted for a shell.
        command: String,
        /// How it ended.
        status: ExitStatus,
        /// The first 64 KiB of what it printed.
        output: String,
    },
    /// The compiler ran for too long, and was ended together with its children.
    #[error("`{command}` was ended after its time limit of {limit:?}\n{output}")]
    Timeout {
        /// The command, quoted for a shell.
        command: String,
        /// The limit.
        limit: Duration,
        /// The first 64 KiB of what it printed.
        output: String,
    },
    /// The system refused an operation on a file.
    #[error("cannot {action} {path:?}: {reason}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// On which file.
        path: PathBuf,
        /// The kind of the system's error.
        kind: io::ErrorKind,
        /// The system's message.
        reason: String,
    },
    /// Another user could put code into a folder.
    #[error("refusing to keep code in {path:?}: {reason}")]
    UnsafeFolder {
        /// The folder.
        path: PathBuf,
        /// Who could, and how.
        reason: String,
    },
    /// A file's name would lead out of its folder.
    #[error("{name:?} is not a plain file name")]
    BadName {
        /// The name.
        name: String,
    },
    /// A library could not be loaded or unloaded.
    #[error("cannot {action} {path:?}: {reason}")]
    Loader {
        /// Which of the two.
        action: &'static str,
        /// The library.
        path: PathBuf,
        /// The loader's message, and its cause if that is known.
        reason: String,
    },
    /// A library lacks a symbol.
    #[error("no symbol {name:?} in {path:?}; it must not be static, and C++ needs extern \"C\"")]
    NoSymbol {
        /// The symbol.
        name: String,
        /// The library.
        path: PathBuf,
    },
    /// A template is malformed, or lacks a value.
    #[error("line {line} of the template: {reason}")]
    Template {
        /// The line, counted from 1.
        line: usize,
        /// What is wrong there.
        reason: String,
    },
    /// An environment variable cannot be understood.
    #[error("{name} is {value:?}, but must be {expected}")]
    Variable {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// The forms that it can take.
        expected: &'static str,
    },
}

impl Error {
    /// Not a `From`, which would keep callers of `get_or_build` from inferring their error's type.
    pub(crate) fn variable(error: rankwise_settings::Error) -> Self {
        Self::Variable { name: error.name, value: error.value, expected: error.expected }
    }

    pub(super) fn io(action: &'static str, path: &Path, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self::Io { action, path: path.to_owned(), kind: error.kind(), reason: error.to_string() }
    }

    pub(super) fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { kind, .. } => Some(*kind),
            _ => None,
        }
    }

    /// Whether a disk or a quota is full, be it we or the compiler who found out.
    pub(super) fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::Compile { output, .. } => {
                output.contains("No space left on device") || output.contains("quota exceeded")
            }
            _ => matches!(self.io_kind(), Some(StorageFull | QuotaExceeded)),
        }
    }
}
