//! What carries a collective's data. Those of host memory are each a [`Carrier`].
//!
//! | Carrier | Takes | Does |
//! |---|---|---|
//! | `shared_memory` | A [`Pass`] | Works in the arena, or in shared buffers |
//! | `links` | A [`Pass`] | Runs a schedule's steps over links |
//! | [`Host`] | A [`Pass`] | Is whichever of those two suits the group |
//! | [`Packing`] | A [`List`] | Packs short tensors, around another carrier |
//! | `staging` | A `Transfer` | Takes a device's data through pinned memory, around another carrier |
//! | `nccl` | A `Transfer` | Checks the ranks' calls while NCCL does it |
//!
//! [`Gpu`] chooses between the last two. `concatenation` lets a list match a peer's single buffer.

mod concatenation;
mod finite;
mod gpu;
mod host;
mod interface;
mod links;
#[cfg(feature = "cuda")]
mod nccl;
mod packing;
mod shared_memory;
mod small;
mod staging;
mod update;
mod values;

pub(crate) use concatenation::{may_be_chunked, sum_buffer, sum_list};
pub use finite::{expects_overflow, set_loss_scale};
pub(crate) use gpu::Gpu;
pub(crate) use host::Host;
pub(crate) use interface::{Carrier, Context, Pass};
pub(crate) use packing::{List, Packing};
pub(crate) use shared_memory::Resources;
pub(crate) use small::all_gather_words;
pub(crate) use update::{Closure, Panic, Update};
pub(crate) use values::{MAX_VALUE_BYTES, exchange_values};
