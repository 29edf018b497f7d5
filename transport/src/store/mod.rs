//! Key-value stores through which ranks find each other.
//!
//! | Store | Shared by |
//! |---|---|
//! | [`MemoryStore`] | The threads of one process |
//! | [`FileStore`] | Processes that can lock one file |
//! | [`TcpStore`] | Clients of a [`StoreServer`] or of PyTorch's `TCPStore` |
//! | [`PrefixStore`] | Users of another store who need keys of their own |

mod error;
mod file;
mod interface;
mod journal;
mod limits;
mod memory;
mod prefix;
mod protocol;
mod server;
mod table;
mod tcp;

pub use error::StoreError;
pub use file::FileStore;
pub use interface::{Route, Store};
pub use limits::{MAX_KEY_BYTES, MAX_STORE_BYTES, MAX_VALUE_BYTES};
pub use memory::MemoryStore;
pub use prefix::PrefixStore;
pub use server::StoreServer;
pub use tcp::TcpStore;
