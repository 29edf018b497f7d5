//! The CUDA driver: its cards, streams, events and memory, and the libraries beside it.

mod api;
mod card;
mod current;
mod event;
mod library;
mod memory;
mod search;
mod stream;

pub use api::check;
pub use card::Card;
pub use current::Current;
pub use event::Timer;
pub use library::{Library, driver_version};
pub(crate) use memory::pool;
pub use search::VARIABLES;
pub(crate) use stream::Handle;
pub use stream::stream_from_raw;

use crate::{DeviceId, Error, Result, Stream};

/// A new stream on the device.
pub(crate) fn open(device: DeviceId) -> Result<Stream> {
    Handle::create(Card::get(device)?).map(Stream::on_gpu).map_err(|error| match error {
        Error::DeviceUnavailable { .. } => error,
        other => Error::DeviceUnavailable { device, reason: other.to_string() },
    })
}
