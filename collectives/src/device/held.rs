//! The buffers of an operation on a device, which may go back to their owner before it ends.

use std::sync::{Arc, Mutex};

use rankwise_devices::Stream;

use crate::health::Health;
use crate::work::{OnDevice, Precede, Slot};
use crate::{Error, lock};

pub(crate) struct Held<B> {
    buffers: Mutex<Option<B>>,
    operation: Arc<dyn Precede>,
    pub(crate) slot: Arc<Slot<B, B>>,
    /// For the outcome, if the buffers have gone back.
    pub(crate) rest: Arc<Slot<(), ()>>,
}

impl<B> Held<B> {
    pub(crate) fn new(buffers: B, operation: Arc<dyn Precede>) -> Arc<Self> {
        let buffers = Mutex::new(Some(buffers));
        Arc::new(Self { buffers, operation, slot: Slot::new(), rest: Slot::new() })
    }

    pub(crate) fn finish(&self, result: Result<(), Error>, health: &Health) {
        let buffers = lock(&self.buffers).take();
        match (buffers, result) {
            (Some(buffers), Ok(())) => self.slot.fill(buffers),
            (Some(buffers), Err(error)) => self.slot.fail(error, buffers, health),
            (None, Ok(())) => self.rest.fill(()),
            (None, Err(error)) => self.rest.fail(error, (), health),
        }
    }
}

impl<B: Send> Precede for Held<B> {
    fn precede(&self, stream: Option<&Stream>) -> bool {
        self.operation.precede(stream)
    }

    fn is_captured(&self) -> bool {
        self.operation.is_captured()
    }
}

impl<B: Send> OnDevice<B> for Held<B> {
    fn hand_back(&self) -> Option<(B, Arc<Slot<(), ()>>)> {
        Some((lock(&self.buffers).take()?, self.rest.clone()))
    }
}
