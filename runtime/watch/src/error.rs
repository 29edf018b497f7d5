//! Why a watch or a debugger could not be set up, or has stopped a job.

use std::path::PathBuf;

use crate::finding::Finding;

/// An error of a watch or a debugger. A server that can't be reached is none: the job goes on.
///
/// `Session::run` returns it inside `rankwise_runtime::Error::Stopped`; see [`Error::of`].
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option, or its environment variable, can't be understood.
    #[error("{name} is {value:?}, but {problem}")]
    Variable {
        /// The variable.
        name: &'static str,
        /// What it holds.
        value: String,
        /// What is wrong with that.
        problem: String,
    },
    /// A watch was hit, on this rank or another.
    #[error(transparent)]
    Found(Box<Finding>),
    /// The person at the debugger ended the job.
    #[error("the job was ended from the debugger")]
    Ended,
    /// A folder is not a dump that this release can read.
    #[error("cannot read {}: {reason}", path.display())]
    Dump {
        /// Its report.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A probe was given ever more names.
    #[error("a probe takes {limit} names, and {name:?} is one more; use the same in every step")]
    TooManyNames {
        /// The name that was refused.
        name: String,
        /// How many it takes.
        limit: usize,
    },
    /// A probe was given a tensor whose elements it can't judge.
    #[error("a probe takes no {dtype}, which {name:?} is; report it as f32")]
    UnsupportedDType {
        /// The tensor's name.
        name: String,
        /// Its dtype.
        dtype: rankwise_devices::DType,
    },
    /// A tensor could not be read.
    #[error(transparent)]
    Device(#[from] rankwise_devices::Error),
}

impl Error {
    /// A watch's or a debugger's reason, if it is what stopped a run.
    pub fn of(error: &rankwise_runtime::Error) -> Option<&Self> {
        match error {
            rankwise_runtime::Error::Stopped(reason) => reason.downcast_ref(),
            _ => None,
        }
    }

    /// What a watch found, if that is what this is.
    pub fn finding(&self) -> Option<&Finding> {
        match self {
            Self::Found(finding) => Some(finding),
            _ => None,
        }
    }
}

impl From<Finding> for Error {
    fn from(finding: Finding) -> Self {
        Self::Found(Box::new(finding))
    }
}

/// The message, since `unwrap` and `main` show errors this way.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}
