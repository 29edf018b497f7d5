#![doc = include_str!("../README.md")]

// The tests of links also run as unit tests, over another kind of link.
#[cfg(test)]
extern crate self as rankwise_transport;

pub mod cipher;
pub mod contact;
mod hints;
pub mod launch;
pub mod limits;
pub mod mailbox;
pub mod mesh;
pub mod net;
pub mod rendezvous;
pub mod report;
pub mod shm;
pub mod status;
pub mod store;
mod sys;
pub mod text;

pub use sys::host::random_bytes;
pub use sys::os::{cpu_time, raise_descriptor_limit};
pub use sys::process::RunDelays;

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
