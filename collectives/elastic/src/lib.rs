#![doc = include_str!("../README.md")]

mod admission;
mod carried;
mod checkpoint;
mod config;
mod contacts;
mod error;
mod founding;
mod gradients;
mod header;
mod job;
mod member;
mod newcomer;
#[allow(unsafe_code)]
mod notice;
mod outer;
mod residual;
mod rounds;
mod samples;
mod snapshot;
mod state;
mod token;
mod transfer;

pub use config::Config;
pub use error::{Error, Result};
pub use gradients::Gradient;
pub use job::Elastic;
pub use rankwise_collectives::{self as collectives, Compression, DType};
pub use samples::Batch;
pub use state::{State, StateError};
