#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod environment;
pub mod host;
mod parse;
mod table;
mod unread;
mod value;

pub use environment::{is_ours, nearest};
pub use parse::{Expected, NO_LIMIT, duration, expand_home, size, switch, time_limit};
pub use table::{cuda, debugger, elastic, group, jit, launcher, names, torch};
pub use unread::{warn_of_unread, warn_of_unread_later};
pub use value::{Error, Place, Value, Variable};
