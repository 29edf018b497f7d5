//! The calls that only Linux has, and the crate's `unsafe` system calls.

pub(crate) mod beacon;
pub(crate) mod fork;
pub(crate) mod host;
pub(crate) mod launcher;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
pub(crate) mod os;
