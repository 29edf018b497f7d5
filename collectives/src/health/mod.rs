//! Runs [`membership`](crate::membership) in a real job, and sees to it that no error goes unseen.
//!
//! The control thread feeds the state machine, and a thread that waits polls it, under one lock for
//! the whole job. A call that goes well takes no lock: it writes its record and reads a few atomics.

mod activity;
mod brake;
mod error_log;
mod handle;
mod loss;
mod registry;
mod status;
mod stopwatch;
mod unseen;
mod wait;

pub use brake::Brake;
pub(crate) use error_log::{ErrorLog, UnseenError, report_missing};
pub(crate) use handle::Health;
pub(crate) use loss::Loss;
pub(crate) use registry::Registry;
pub use status::{State, Status};
pub(crate) use wait::{Pace, Subject, Wait, mark_progress_thread};

pub(crate) use crate::membership::Awaited;
pub use crate::membership::Claim;
