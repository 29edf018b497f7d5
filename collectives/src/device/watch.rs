//! Waiting for a device, which wakes nobody.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rankwise_devices::{Device, DeviceId, Pending, Stream};

use crate::health::{Awaited, Health, Pace, Subject, Wait};
use crate::{Call, Cause, Error, lock};

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_micros(500);
const INSPECTION: Duration = Duration::from_millis(20);

/// Looks until it is `ready`, under the group's deadline, and has a long wait `inspect` the device.
///
/// A rank that waits for its own stream gives itself as `awaited`.
pub(crate) fn watch(
    health: &Health,
    call: Call,
    awaited: &[Awaited],
    mut ready: impl FnMut() -> bool,
    mut inspect: impl FnMut() -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut wait, began) = (Wait::on(Subject::Other, health, Pace::Polite), Instant::now());
    let mut due = Duration::ZERO;
    while !ready() {
        if !health.has_failed() && wait.back_off() {
            continue;
        }
        let waited = began.elapsed();
        if waited >= due || health.has_failed() {
            due = waited + wait.check(call, awaited)?.min(INSPECTION);
            if waited >= INSPECTION {
                inspect()?;
            }
        }
        std::thread::sleep((waited / 16).clamp(SHORTEST_NAP, LONGEST_NAP));
    }
    Ok(())
}

/// Asks whether a device is well, on a thread of its own, since that takes a driver call.
#[derive(Debug)]
pub(crate) struct Prober {
    thread: Stream,
    /// It has one question at a time.
    last: Mutex<Option<Pending<()>>>,
}

impl Prober {
    pub(crate) fn new() -> Self {
        Self { thread: Device::cpu().stream().clone(), last: Mutex::default() }
    }

    /// Has the group failed soon if the stream's device has, as every driver call then does.
    pub(crate) fn probe(&self, stream: &Stream, health: &Arc<Health>) {
        let mut last = lock(&self.last);
        if last.as_ref().is_none_or(Pending::is_completed) {
            let (stream, health) = (stream.clone(), health.clone());
            *last = Some(self.thread.enqueue(move || {
                if let Err(error) = stream.record() {
                    device_failure(&health, stream.device(), error);
                }
            }));
        }
    }
}

/// Fails the group because this rank's device has.
#[cold]
pub(crate) fn device_failure(
    health: &Health,
    device: DeviceId,
    error: impl std::fmt::Display,
) -> Error {
    health.blame_self(Cause::Aborted, format_args!("failed on {device}: {error}"));
    health.error(None)
}
