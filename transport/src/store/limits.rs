//! How much a store takes.

/// The longest key, in bytes. PyTorch's server has the same limit.
pub const MAX_KEY_BYTES: usize = 8 << 10;
/// The longest value in one call, in bytes. PyTorch's server has the same limit.
pub const MAX_VALUE_BYTES: usize = 8 << 20;
/// The most that a store of this crate holds, in bytes.
pub const MAX_STORE_BYTES: usize = 256 << 20;
