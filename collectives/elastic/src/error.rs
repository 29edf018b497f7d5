//! Why a rank can't go on.

use std::io;
use std::path::PathBuf;

use crate::state::StateError;

/// The result of a job's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of an elastic job. Another rank's death is not an error, since the job goes on.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This rank came, or came back, after the job's end. The program should exit with status 0.
    #[error("the job has finished")]
    Finished,
    /// This rank has left at the end of a step, as SIGTERM or [`leave`](crate::Elastic::leave) asked.
    #[error("this rank has left the job at step {0}, as it was asked to")]
    Left(u64),
    /// A collective was called on a rank that is no member. Its next step will see to that.
    #[error(
        "this rank is outside the job until its next step, so it can't take part in a collective. \
         A newcomer's collectives must come after its first step"
    )]
    Outside,
    /// The root of a broadcast was lost. The job goes on.
    #[error(
        "the process that was rank {0} in the last step has died or has another rank now, so it can't broadcast"
    )]
    RootLost(usize),
    /// The program's call was refused.
    #[error("{0}")]
    Usage(String),
    /// Two ranks, or a rank and a checkpoint, are not of the same job.
    #[error(
        "{other} has {}, but this rank has {}",
        apart_from(theirs, ours),
        apart_from(ours, theirs)
    )]
    Mismatch {
        /// Who differs.
        other: String,
        /// Its settings.
        theirs: String,
        /// This rank's.
        ours: String,
    },
    /// No member of the job can be found, or none has let this rank in.
    #[error("cannot join the job: {0}")]
    Unreachable(String),
    /// A checkpoint can't be read or written.
    #[error("cannot use {}: {reason}", path.display())]
    Checkpoint {
        /// The file or its folder.
        path: PathBuf,
        /// What is wrong with it.
        reason: io::Error,
    },
    /// The program could not save or load its state.
    #[error("cannot save or load the state: {0}")]
    State(#[source] StateError),
    /// What another rank sent is not what it said that it would be.
    #[error("another rank's {0} arrived damaged")]
    Damaged(&'static str),
    /// [`Options::interrupt`](rankwise_collectives::Options::interrupt) ended a wait.
    #[error("the wait was interrupted")]
    Interrupted,
    /// The system refused a thread, a socket or memory.
    #[error(transparent)]
    System(#[from] io::Error),
    /// The group could not form, has no majority, or failed in a way that would repeat, such as
    /// ranks that make different calls.
    #[error(transparent)]
    Group(#[from] rankwise_collectives::Error),
}

/// The message, since `unwrap` and `main` show errors this way.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl<B> From<rankwise_collectives::Failed<B>> for Error {
    fn from(failed: rankwise_collectives::Failed<B>) -> Self {
        Self::Group(failed.into())
    }
}

/// For what becomes of no other kind.
pub(crate) fn system(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    io::Error::other(error).into()
}

/// `settings` without each `name=value` that `others` has too, unless that would leave nothing.
fn apart_from(settings: &str, others: &str) -> String {
    let is_shared = |word: &&str| word.contains('=') && others.split(' ').any(|it| it == *word);
    let rest = Vec::from_iter(settings.split(' ').filter(|word| !is_shared(word))).join(" ");
    if rest.is_empty() { settings.to_owned() } else { rest }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_shows_only_the_settings_that_differ() {
        let [theirs, ours] =
            ["int4", "int8"].map(|form| format!("seed=0 compress={form} tensors=2"));
        let error = Error::Mismatch { other: "rank 1".into(), theirs, ours };
        assert_eq!(error.to_string(), "rank 1 has compress=int4, but this rank has compress=int8");
    }
}
