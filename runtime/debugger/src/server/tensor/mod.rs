//! The tensors that ranks have sent, and the ways to look at them.

mod array;
mod content;
mod grid;
mod number;
mod slice;
mod store;
mod summary;

pub use self::array::{Array, Values};
pub use self::content::{Content, Held};
pub use self::grid::Grid;
pub use self::number::Number;
pub use self::store::Store;
pub use self::summary::{Statistics, compare};
