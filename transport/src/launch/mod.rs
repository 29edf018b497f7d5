//! Works out, from a launcher's variables, which rank this process is and where the store is.

mod description;
mod detect;
mod error;
mod identity;
mod kubeflow;
mod messenger;
mod nesting;
mod pmi;
mod slurm;
mod variables;

pub use description::{Launch, Launcher, StoreLocation};
pub use error::LaunchError;
pub(crate) use identity::Identity;
pub use messenger::Messenger;
