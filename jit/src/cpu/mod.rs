//! Runs a schedule on host memory.
//!
//! The iteration shape is cut into tiles that fit the cache, and all stages visit a group of lines
//! before the next is touched. Only the innermost work, a pass over a tile, is either compiled or
//! interpreted. Strides, folds and threads are handled here for both, which is why one library
//! serves every shape and layout, and why the two agree.

mod budget;
pub(crate) mod c;
mod code;
mod fold;
mod geometry;
mod interpreter;
mod parallel;
mod pass;
mod pool;
mod scratch;
mod sys;
mod tile;
mod worker;

pub(crate) use self::budget::thread_budget;
pub(crate) use self::code::Code;
pub(crate) use self::geometry::Geometry;
pub(crate) use self::pool::Pool;
pub(crate) use self::scratch::{Lease, Recycled, recycled};
pub(crate) use self::worker::Call;
