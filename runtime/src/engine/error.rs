//! What an engine reports.

use std::error::Error;

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// The engine's library is missing or unfit. The text says how to get it.
    #[error("{0}")]
    Unavailable(String),
    /// The bytes are not a model that this engine can load.
    #[error("cannot load the model: {0}")]
    InvalidModel(String),
    /// The model or the device is of a kind that this engine doesn't handle.
    #[error("{0}")]
    Unsupported(String),
    /// The inputs, outputs or workspace are not what the model needs.
    #[error("{0}")]
    Argument(String),
    /// The engine failed, and this is its own message.
    #[error("{0}")]
    Failed(String),
    /// Memory could not be allocated or viewed.
    #[error(transparent)]
    Device(#[from] rankwise_devices::Error),
    /// An error of the engine's own type.
    #[error(transparent)]
    Other(Box<dyn Error + Send + Sync>),
}
