//! What a request is answered with.

use bytes::Bytes;
use hyper::StatusCode;

pub const JSON: &str = "application/json";

/// A body and its media type.
pub struct Payload(pub &'static str, pub Bytes);

pub struct Refusal(pub StatusCode, pub String);

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self(StatusCode::BAD_REQUEST, reason)
    }
}
