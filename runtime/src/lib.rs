#![doc = include_str!("../README.md")]

mod codec;
pub mod engine;
mod error;
mod gradient;
mod graph;
mod nested;
pub mod npy;
pub mod optimizer;
mod outputs;
mod packed;
mod plan;
mod run;
mod saved;

pub use rankwise_collectives::{ProcessGroup, ReduceOp};
pub use rankwise_devices::{
    DType, Device, DeviceId, ElementType, Quantization, QuantizedKind, Tensor, TensorRef,
};
pub use rankwise_jit::{Jit, Op, Reduction, Scalar};
// Their errors, streams and allocators appear in this crate's signatures.
pub use {
    rankwise_collectives as collectives, rankwise_devices as devices, rankwise_elastic as elastic,
    rankwise_jit as jit,
};

pub use self::engine::Dimension;
pub use self::error::{Divergence, Error, Fault, Result};
pub use self::graph::{
    Collective, EngineCall, Fact, Graph, Location, Node, NodeId, Operand, Scope, Update, Value,
    ValueId, WORLD,
};
pub use self::nested::{GraphFormat, GraphModel};
pub use self::outputs::Outputs;
pub use self::plan::Summary;
pub use self::run::{
    Absence, Elastic, Event, Feed, Observer, Profile, ProfileEntry, Recording, Seen, Session,
    SessionBuilder, SessionStats, Step, Stop,
};
