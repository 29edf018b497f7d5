#![doc = include_str!("../README.md")]

mod data_parallel;
mod description;
mod elastic_training;
mod error;
mod group;
mod host;
mod optimizer;
mod parts;
mod state;
mod tensor_parallel;
mod variables;

pub use data_parallel::DataParallel;
pub use elastic_training::Elastic;
pub use error::Error;
pub use group::Group;
pub use optimizer::{AdamW, OptimizerState};
pub use rankwise_collectives::{self as collectives, ProcessGroup, ReduceOp};
pub use rankwise_elastic as elastic;

type Result<T, E = Error> = std::result::Result<T, E>;
