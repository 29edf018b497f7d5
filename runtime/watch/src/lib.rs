#![doc = include_str!("../README.md")]

mod condition;
mod drift;
mod dump;
mod error;
mod finding;
mod graph;
mod inspector;
mod membership;
mod numbers;
mod observer;
mod operation;
mod options;
mod origin;
mod probe;
mod reports;
mod rule;
mod source;
mod stop;
mod trail;
mod watch;

pub use self::drift::{Replica, Replicas};
pub use self::error::Error;
pub use self::finding::{Finding, SavedTensor};
pub use self::operation::{Operation, Phase};
pub use self::options::Options;
pub use self::probe::Probe;
pub use self::watch::{Watch, attach};

/// What a debugger is built from: an [`Inspector`](inspect::Inspector) sees all that a watch sees,
/// and can test it by the same conditions.
pub mod inspect {
    pub use crate::condition::{Comparison, Condition, Measure, Threshold};
    pub use crate::inspector::{Inspector, Report};
    pub use crate::membership::Membership;
    pub use crate::numbers::{
        NonFinite, Statistics, dtype_of, find_non_finite, for_each_piece, is_finite,
    };
    pub use crate::origin::{Operand, Origin, Source, Taint, value_of};
    pub use crate::source::Sources;
    pub use crate::trail::Blame;
}
