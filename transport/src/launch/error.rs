//! Why a launch cannot be made out.

use super::description::Launcher;
use super::messenger::Messenger;

/// Why a launcher's variables or services cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// A variable cannot be parsed.
    #[error("{name} is {value:?}, but should be {expected}")]
    BadVariable {
        /// Its name.
        name: &'static str,
        /// Its value.
        value: String,
        /// What it should hold.
        expected: &'static str,
    },
    /// One variable of a pair is set.
    #[error("{present} is set, but {absent} is not")]
    MissingVariable {
        /// The one that is set.
        present: &'static str,
        /// The other.
        absent: &'static str,
    },
    /// `RANK` and `WORLD_SIZE` describe a job of one, inside a launcher that started several.
    #[error(
        "WORLD_SIZE is 1, but {launcher} started {size} processes. Unset RANK and WORLD_SIZE to \
         make them one job, or that launcher's variables to run each alone"
    )]
    Contradiction {
        /// The launcher.
        launcher: Launcher,
        /// Its number of ranks.
        size: usize,
    },
    /// The only rank of torchrun or `rankwise run` is a launcher that started several.
    #[error(
        "`{outer}` made a job of one rank, but inside it {launcher} started {size} \
         processes. Use only one of the two launchers"
    )]
    Nested {
        /// The outer launcher.
        outer: Launcher,
        /// The inner launcher.
        launcher: Launcher,
        /// Its number of ranks.
        size: usize,
    },
    /// Kubeflow's variables ask for what only torchrun can do.
    #[error(
        "{name} is {value:?}, but this process was not started by torchrun, which reads that. \
         Start it with `torchrun --no-python`, or set RANK and WORLD_SIZE"
    )]
    NeedsTorchrun {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
    },
    /// Only PMIx knows the size of the job, and it cannot be asked.
    #[error(
        "PMIX_RANK is set, but PMIx does not tell the job's size: {0}. Set RANK and WORLD_SIZE"
    )]
    NoSize(String),
    /// The ranks have no way to find each other.
    #[error("cannot find the other ranks: {advice}")]
    NoStore {
        /// What to set.
        advice: &'static str,
    },
    /// The launcher did not pass on rank 0's address.
    #[error(
        "cannot get rank 0's address through {messenger}: {reason}. Give every rank MASTER_ADDR, \
         the name of rank 0's host, in its place"
    )]
    Messenger {
        /// The service that was tried.
        messenger: Messenger,
        /// How it failed.
        reason: String,
    },
    /// Some rank never asked the launcher for rank 0's address.
    #[error(
        "not every rank joined in time, or only some have a token, and {0} cannot say which are \
         missing"
    )]
    MessengerTimeout(Messenger),
}
