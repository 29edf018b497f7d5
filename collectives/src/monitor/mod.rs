//! Looks at a job from inside: names slow ranks, and answers `rankwise status`.
//!
//! Each rank has a thread for it, which sleeps on the rank's status socket. It asks the other ranks
//! over the control channel, whose thread answers however stuck their programs are.

mod client;
mod counter;
mod load;
mod message;
mod report;
mod responder;
mod straggler;
mod thread;

pub use client::RunningJob;
pub use report::{JobStatus, RankStatus};
pub(crate) use responder::Responder;
pub(crate) use thread::Monitor;
