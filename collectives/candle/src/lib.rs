#![doc = include_str!("../README.md")]

mod data_parallel;
mod description;
mod error;
mod group;
mod host;
mod parts;
mod tensor_parallel;
mod variables;

pub use data_parallel::DataParallel;
pub use error::Error;
pub use group::Group;
pub use rankwise_collectives::{self as collectives, ProcessGroup, ReduceOp};

type Result<T, E = Error> = std::result::Result<T, E>;
