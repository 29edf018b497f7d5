//! What can go wrong, and where.

use std::path::PathBuf;
use std::{fmt, io};

use rankwise_collectives::Failure;

use crate::Location;
use crate::engine::EngineError;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a graph could not be built, run, saved or loaded.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One node is at fault.
    #[error("node {node}, built at {location}: {fault}")]
    Node {
        /// Its name, with its scope.
        node: String,
        /// The call that made it.
        location: Location,
        /// What is wrong with it.
        fault: Box<Fault>,
    },
    /// A call's own arguments are wrong: an unknown name, say, or a missing feed.
    #[error("{0}")]
    Argument(String),
    /// A parameter can't be used: this rank has only a shard of it, or a failure has left it partly
    /// updated or incomplete.
    #[error("{0}")]
    Unavailable(String),
    /// Ranks that should hold one model have different parameters, or would update them differently.
    #[error(transparent)]
    Diverged(Box<Divergence>),
    /// The bytes are not a saved graph or weights that this release can read.
    #[error("{0}")]
    Format(String),
    /// A file could not be read or written.
    #[error("cannot {action} {}: {error}", path.display())]
    File {
        /// `read` or `write`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's reason.
        error: io::Error,
    },
    /// The observer ended the run, with this error of its own.
    #[error("{0}")]
    Stopped(Box<dyn std::error::Error + Send + Sync>),
    /// A collective that belongs to no node failed. The error names the rank.
    #[error(transparent)]
    Collective(#[from] rankwise_collectives::Error),
    /// This rank's part in an [elastic](crate::Elastic) job has ended, or the job refused the call.
    #[error(transparent)]
    Elastic(#[from] rankwise_elastic::Error),
    /// A model could not be saved or loaded.
    #[error(transparent)]
    Engine(#[from] EngineError),
    /// A device could not be opened, or is out of memory.
    #[error(transparent)]
    Device(#[from] rankwise_devices::Error),
    /// The JIT could not be set up.
    #[error(transparent)]
    Jit(#[from] rankwise_jit::Error),
    /// A pass broke the graph. This is a bug in rankwise, and nothing was run.
    #[error("a bug in rankwise: after {pass}, {problem}")]
    Unsound {
        /// The pass.
        pass: &'static str,
        /// What the verifier found.
        problem: String,
    },
}

/// The message, since `unwrap` and `main` show errors this way.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl Error {
    /// What is wrong with the node, if a node is at fault.
    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Node { fault, .. } => Some(fault),
            _ => None,
        }
    }

    /// Which rank ended a group and how, if that is the reason for this error.
    pub fn failure(&self) -> Option<&Failure> {
        match (self, self.fault()) {
            (Self::Collective(error), _) | (_, Some(Fault::Collective(error))) => error.failure(),
            (Self::Elastic(rankwise_elastic::Error::Group(error)), _) => error.failure(),
            (Self::Diverged(divergence), _) => divergence.cause.as_ref()?.failure(),
            _ => None,
        }
    }
}

/// Which values differ, and on which ranks.
#[derive(Debug)]
pub struct Divergence {
    /// The names of the parameters, or of the scalars and constants that their updates read.
    pub names: Vec<String>,
    /// The world ranks outside the largest set that agrees. If some ranks did not come to compare,
    /// this rank alone.
    pub ranks: Vec<usize>,
    pub(crate) account: String,
    pub(crate) cause: Option<rankwise_collectives::Error>,
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = choices(&self.names);
        write!(f, "the ranks differ in: {names}; {}", self.account)
    }
}

impl std::error::Error for Divergence {}

/// What is wrong with one node.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// Its operands or attributes don't fit: shapes, dtypes, devices, or an index out of range.
    #[error("{0}")]
    Invalid(String),
    /// Its collective failed. The error names the rank.
    #[error(transparent)]
    Collective(#[from] rankwise_collectives::Error),
    /// Its engine failed.
    #[error(transparent)]
    Engine(#[from] EngineError),
    /// Its kernel could not be made or run.
    #[error(transparent)]
    Jit(#[from] rankwise_jit::Error),
    /// Its memory could not be allocated or viewed.
    #[error(transparent)]
    Device(#[from] rankwise_devices::Error),
}

impl From<String> for Fault {
    fn from(reason: String) -> Self {
        Self::Invalid(reason)
    }
}

/// Returns a formatted reason as the error, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)*) => {
        if !$condition {
            return Err(format!($($reason)*).into());
        }
    };
}
pub(crate) use require;

/// Lists the names that would have been right, for a message.
pub(crate) fn choices(names: impl IntoIterator<Item: fmt::Display>) -> String {
    const SHOWN: usize = 20;
    let mut names = names.into_iter();
    let shown = Vec::from_iter(names.by_ref().take(SHOWN).map(|name| name.to_string()));
    match names.count() {
        0 if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
