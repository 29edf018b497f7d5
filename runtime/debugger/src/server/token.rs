//! The secret that pages present, and that encrypts jobs' connections.

use std::io;

use hmac_sha256::Hash;
use rankwise_transport::random_bytes;

pub struct Token(String);

impl Token {
    pub fn new(text: &str) -> Option<Self> {
        let fits_in_a_link =
            text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._~".contains(&b));
        (fits_in_a_link && (16..=256).contains(&text.len())).then(|| Self(text.into()))
    }

    pub fn random() -> io::Result<Self> {
        random().map(Self)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether a request's `Authorization` has it.
    pub fn is_in(&self, headers: &hyper::HeaderMap) -> bool {
        let header = headers.get(hyper::header::AUTHORIZATION);
        let given = header.and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        // The time taken to compare digests says nothing about the token.
        given.is_some_and(|given| Hash::hash(given) == Hash::hash(self.0.as_bytes()))
    }
}

/// 128 random bits, in hex.
pub fn random() -> io::Result<String> {
    Ok(hex(&random_bytes::<16>()?))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
