//! Memory that the ranks of one host share, and the protocols that run on it.
//!
//! Every offset is computed locally and every length a peer writes is checked, so a confused peer
//! can garble data but cannot make this process touch memory outside a mapping.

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
