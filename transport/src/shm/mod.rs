//! Memory that the ranks of one host share, and the protocols that run on it.
//!
//! Every offset is computed locally and every length a peer writes is checked, so a confused peer
//! can garble data but cannot make this process touch memory outside a mapping.
//!
//! A rank that waits in an arena sleeps on a futex, and one that waits on a ring sleeps on a Unix
//! socket. Either way a writer makes a system call only if a flag says that someone sleeps.

mod arena;
mod copy;
mod layout;
mod loan;
mod mapping;
mod protocol;
mod ring;
mod tree;
mod window;

use std::sync::atomic;

pub use arena::{Arena, ArenaWaker, Stamp};
pub use copy::{Destination, copy};
pub use layout::Layout;
pub use loan::{Loan, Ticket};
pub use mapping::Segment;
pub(crate) use ring::Ring;
pub use tree::Domain;
pub use window::Window;
