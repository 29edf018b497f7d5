//! The numbers of PyTorch's TCPStore protocol. A request is an opcode and then its fields, with no
//! outer length; there is no error reply.
//!
//! The server refuses a request by closing the connection. Integers are little-endian, and a key or
//! a value is a `u64` length and then its bytes. Clients put `/` before every key.
//!
//! | Opcode | Fields | Reply |
//! |---|---|---|
//! | `VALIDATE`, which must come first | `u32` [`MAGIC`] | |
//! | `SET`, `APPEND`, `QUEUE_PUSH` | key, value | |
//! | `COMPARE_SET` | key, expected, desired | The value now, or `expected` if the key stays absent |
//! | `GET` | key | The value, which is empty if absent |
//! | `ADD` | key, `i64` | `i64` total, which is stored as decimal text |
//! | `CHECK`, `WAIT` | `u64` count, keys | `u8` |
//! | `NUM_KEYS` | | `i64` |
//! | `DELETE` | key | `i64` 1 if it existed, else 0 |
//! | `MULTI_GET` | `u64` count, keys | The values |
//! | `MULTI_SET` | `u64` count, pairs | |
//! | `CANCEL_WAIT` | | `u8` |
//! | `PING` | `u32` | The same |
//! | `QUEUE_POP` | key | `i64` length before, then the value if there was one |
//! | `QUEUE_LEN` | key | `i64` |
//! | `LIST_KEYS` | | `i64` count, keys |
//! | `BARRIER` | key, `i64` size | `u8`, once `size` have arrived |
//!
//! `BARRIER` has not been run against PyTorch's client, which does not offer it to Python.

pub(super) const MAGIC: u32 = 0x3C85_F7CE;
/// The most keys in one request.
pub(super) const KEYS_LIMIT: usize = 128 << 10;

/// The reply to CHECK if all keys exist, and to WAIT and BARRIER once they are over.
pub(super) const READY: u8 = 0;
/// The reply to CHECK if a key is absent.
pub(super) const NOT_READY: u8 = 1;
/// The reply to CANCEL_WAIT.
pub(super) const CANCELLED: u8 = 1;

pub(super) mod op {
    pub const VALIDATE: u8 = 0;
    pub const SET: u8 = 1;
    pub const COMPARE_SET: u8 = 2;
    pub const GET: u8 = 3;
    pub const ADD: u8 = 4;
    pub const CHECK: u8 = 5;
    pub const WAIT: u8 = 6;
    pub const NUM_KEYS: u8 = 7;
    pub const DELETE: u8 = 8;
    pub const APPEND: u8 = 9;
    pub const MULTI_GET: u8 = 10;
    pub const MULTI_SET: u8 = 11;
    pub const CANCEL_WAIT: u8 = 12;
    pub const PING: u8 = 13;
    pub const QUEUE_PUSH: u8 = 14;
    pub const QUEUE_POP: u8 = 15;
    pub const QUEUE_LEN: u8 = 16;
    pub const LIST_KEYS: u8 = 17;
    pub const BARRIER: u8 = 18;
}
