#![doc = include_str!("../README.md")]

mod client;
mod condition;
mod connection;
mod debugger;
mod error;
mod membership;
mod numbers;
mod options;
mod origin;
mod probe;
mod proof;
mod proto;
#[cfg(feature = "server")]
pub mod server;
mod source;
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

use rankwise_collectives::warn;

pub use self::debugger::{Debugger, attach};
pub use self::error::Error;
pub use self::options::Options;
pub use self::probe::Probe;
pub use self::watch::{Finding, SavedTensor};

/// A debugger that has lost its way in a panic must not take the job's other threads with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
