//! The format of one entry: the magic, the version, a digest of key and payload, and the payload.
//!
//! The magic is `RKWJ`, the version is a little-endian `u32`, and the digest is the SHA-256 of the
//! key's 32 bytes and the payload. `tests/native/samples/v1.entry` is a sample.

use crate::native::Key;

/// Also part of the folder's name, so that releases with different formats never meet.
pub(super) const VERSION: u32 = 1;
const MAGIC: &[u8; 4] = b"RKWJ";
pub(super) const HEADER_BYTES: usize = 40;

pub(super) fn header(key: &Key, payload: &[u8]) -> Vec<u8> {
    [MAGIC, &VERSION.to_le_bytes(), key.with(payload).as_ref()].concat()
}

/// The payload, if `bytes` are a whole entry of this version for `key`.
pub(super) fn decode(key: &Key, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
    let (found, payload) = bytes.split_at_checked(HEADER_BYTES)?;
    if found != header(key, payload) {
        return None;
    }
    bytes.drain(..HEADER_BYTES);
    Some(bytes)
}
