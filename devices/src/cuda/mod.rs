//! NVIDIA GPUs: their properties, their libraries, and the way in for other CUDA code.
//!
//! Tensors, streams and copies need nothing from here: [`Device::open`](crate::Device::open) a
//! [`DeviceId::Cuda`]. Everything runs in the cards' primary contexts, as in PyTorch and cudarc, and
//! leaves the calling thread's current context as it was.

mod card;
mod driver;
mod event;
mod interop;
mod library;
mod memory;
mod search;
mod stream;

pub use card::Card;
pub use cudarc;
pub use driver::{check, driver_version};
pub use event::Timer;
pub use interop::{
    is_capturing, stream_from_cudarc, stream_from_raw, tensor_from_cudarc, with_view, with_view_mut,
};
pub use library::Library;
pub use search::VARIABLES;
pub use stream::Current;

use crate::{DeviceId, Error, Result, Stream};

/// A new stream on the device.
pub(crate) fn open(device: DeviceId) -> Result<Stream> {
    stream::Handle::create(Card::get(device)?).map(Stream::on_gpu).map_err(|error| match error {
        Error::DeviceUnavailable { .. } => error,
        other => Error::DeviceUnavailable { device, reason: other.to_string() },
    })
}
