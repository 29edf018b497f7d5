#![doc = include_str!("../README.md")]

mod client;
mod debugger;
mod encrypted;
mod model;
mod options;
mod probe;
mod proto;
#[cfg(feature = "server")]
pub mod server;
mod sync;

pub use rankwise_watch::{Error, Finding, SavedTensor};

pub use self::debugger::{Debugger, attach};
pub use self::options::Options;
pub use self::probe::Probe;
