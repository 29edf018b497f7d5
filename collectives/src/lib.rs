#![doc = include_str!("../README.md")]

mod call;
mod carrier;
mod collective;
mod compression;
mod cut;
mod device;
mod engine;
mod error;
mod fields;
mod group;
mod health;
mod job;
mod kind;
mod launched;
mod membership;
mod messages;
mod monitor;
mod operation;
mod options;
mod progress;
mod queue;
mod reduce;
mod schedule;
mod shared_buffer;
#[cfg(any(test, feature = "simulator"))]
pub mod simulator;
pub mod site;
pub mod testing;
mod trace;
mod update;
mod warning;
mod work;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use call::Call;
pub use carrier::{expects_overflow, set_loss_scale};
pub use compression::{Compression, UnknownCompression};
pub use error::{ArgumentError, Cause, Error, Failure};
pub use group::ProcessGroup;
pub use health::{Brake, Claim, State, Status};
pub use monitor::{JobStatus, RankStatus, RunningJob};
pub use options::{Options, ThreadPool, Transport};
pub use rankwise_devices as devices;
pub use rankwise_devices::{
    Buffer, BufferMut, DType, Dynamic, Element, HostBuffer, RawBuffer, Stream, StreamView, Tensor,
    View, ViewMut, bf16, complex32, complex64, complex128, f8e4m3, f8e5m2, f16,
};
pub use rankwise_transport::rendezvous::RendezvousError;
pub use rankwise_transport::store;
pub use reduce::ReduceOp;
pub use schedule::{Algorithm, UnknownAlgorithm};
pub use shared_buffer::SharedBuffer;
pub use update::{Piece, UpdateError, shard};
pub use warning::warn;
pub use work::{Failed, Received, Work};

/// A panic under one of this crate's locks fails the group, which is what guards the data after it.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
