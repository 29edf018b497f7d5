//! What we read of a model ourselves: its ports, its nodes, and the files that it refers to.

pub(crate) mod bundle;
pub(crate) mod external;
pub(crate) mod graph;
pub(crate) mod outline;
mod protobuf;

use rankwise_runtime::engine::EngineError;

pub(crate) fn invalid(reason: impl Into<String>) -> EngineError {
    EngineError::InvalidModel(reason.into())
}
