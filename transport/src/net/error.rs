//! Why an address cannot be used.

use std::io;
use std::sync::Arc;

use super::host_port::HostPort;

/// Why an address could not be parsed, listened on or reached.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NetError {
    /// The text is not an address.
    #[error("{text:?} is not an address: {reason}")]
    BadAddress {
        /// The text as it was given.
        text: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The address could not be bound.
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        /// The address, with its port or range of ports.
        address: String,
        /// The system's error.
        cause: Arc<io::Error>,
    },
    /// No try at connecting had succeeded by the deadline.
    #[error("cannot connect to {address}: {cause}")]
    Connect {
        /// The address as it was given.
        address: HostPort,
        /// The error of the last try.
        cause: Arc<io::Error>,
    },
    /// Nobody had connected by the deadline.
    #[error("nobody connected before the deadline")]
    AcceptTimeout,
    /// The listener failed.
    #[error("cannot accept a connection: {0}")]
    Accept(Arc<io::Error>),
}

impl NetError {
    /// The kind of the system's error, where there is one.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Listen { cause, .. } | Self::Connect { cause, .. } | Self::Accept(cause) => {
                Some(cause.kind())
            }
            Self::BadAddress { .. } | Self::AcceptTimeout => None,
        }
    }
}
