use std::fmt;

use candle_core::DType;

/// An error of a collective on candle's tensors.
///
/// A tensor that one rank refuses gives an error on every rank of the call, and the group goes on.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The group refused the call, or has failed.
    #[error(transparent)]
    Collective(#[from] rankwise_collectives::Error),
    /// This rank's part in an elastic job has ended, or the job refused the call.
    #[error(transparent)]
    Elastic(#[from] rankwise_elastic::Error),
    /// candle refused something, such as a dimension that the tensor lacks.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// The tensor is not in host memory.
    #[error("the tensor is on a {0} device, not the CPU; move it with to_device(&Device::Cpu)")]
    Device(&'static str),
    /// The dtype cannot take part in this operation.
    #[error("{} tensors cannot be {action}", dtype.as_str())]
    DType {
        /// The tensor's dtype.
        dtype: DType,
        /// What was to be done with it.
        action: &'static str,
    },
    /// The call makes no sense on this rank.
    #[error("{0}")]
    Argument(String),
    /// The ranks' tensors or variables don't go together.
    #[error("{0}")]
    Mismatch(String),
    /// Another rank could not take part.
    #[error("rank {rank} refused the call: {reason}")]
    Refused {
        /// The first such rank of the group.
        rank: usize,
        /// Its error.
        reason: String,
    },
    /// Something is wrong with one variable, or with its gradient.
    #[error("variable {name:?}: {reason}")]
    Variable {
        /// Its name.
        name: String,
        /// What is wrong.
        reason: Box<Error>,
    },
}

impl Error {
    pub(crate) fn of_variable(name: &str) -> impl FnOnce(Self) -> Self {
        move |reason| Self::Variable { name: name.into(), reason: Box::new(reason) }
    }
}

/// The message, since `unwrap` and `main` show errors this way.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Lets `?` work in a function that returns candle's `Result`.
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            error => Self::Wrapped(Box::new(error)),
        }
    }
}
