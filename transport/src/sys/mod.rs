//! The calls that only Linux has, and the crate's `unsafe` system calls.

pub(crate) mod beacon;
pub(crate) mod fork;
pub(crate) mod host;
pub(crate) mod launcher;
pub(crate) mod os;
pub(crate) mod process;
