//! The driver's events.

use std::ffi::c_void;
use std::sync::Mutex;
use std::time::Duration;
use std::{fmt, ptr};

use cudarc::driver::sys::{CUevent, CUevent_flags as Flag};

use super::api::{NOT_READY, call};
use super::{Card, Current};
use crate::stream::GpuEvent;
use crate::{Result, Stream, lock};

/// How many events of each kind a card keeps, to save making them.
const MAX_SPARES: usize = 1024;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Plain,
    /// Those who wait for it sleep.
    Blocking,
    Timed,
}

pub(super) struct Recorded {
    card: &'static Card,
    event: CUevent,
    kind: Kind,
    stream_id: u64,
}

// SAFETY: the driver's handles belong to no thread, and its calls may be made from any.
unsafe impl Send for Recorded {}
// SAFETY: as above.
unsafe impl Sync for Recorded {}

impl Recorded {
    pub(super) fn new(current: &Current<'_>, kind: Kind) -> Result<Self> {
        let card = current.card();
        let spare = spares(card, kind).and_then(|spares| lock(spares).pop());
        let mut event = ptr::with_exposed_provenance_mut(spare.unwrap_or(0));
        if spare.is_none() {
            let untimed = Flag::CU_EVENT_DISABLE_TIMING as u32;
            let flags = match kind {
                Kind::Plain => untimed,
                Kind::Blocking => untimed | Flag::CU_EVENT_BLOCKING_SYNC as u32,
                Kind::Timed => 0,
            };
            // SAFETY: a valid place.
            unsafe { call!(card.driver, cuEventCreate(&mut event, flags))? };
        }
        let recorded = Self { card, event, kind, stream_id: current.stream_id };
        // SAFETY: live handles of one context. Waits that were queued for a spare's earlier
        // recording are not affected.
        unsafe { call!(card.driver, cuEventRecord(event, current.stream().cast()))? };
        Ok(recorded)
    }
}

fn spares(card: &Card, kind: Kind) -> Option<&Mutex<Vec<usize>>> {
    card.spare_events.get(kind as usize)
}

impl GpuEvent for Recorded {
    fn stream_id(&self) -> u64 {
        self.stream_id
    }

    fn handle(&self) -> *mut c_void {
        self.event.cast()
    }

    fn is_completed(&self) -> bool {
        let Ok(_entered) = self.card.enter() else { return true };
        // SAFETY: a live event.
        unsafe { (self.card.driver.cuEventQuery)(self.event) != NOT_READY }
    }

    fn synchronize(&self) -> Result<()> {
        let _entered = self.card.enter()?;
        // SAFETY: a live event.
        unsafe { call!(self.card.driver, cuEventSynchronize(self.event)) }
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if self.card.require_unforked().is_err() {
            return;
        }
        let room = spares(self.card, self.kind).map(lock).filter(|it| it.len() < MAX_SPARES);
        if let Some(mut spares) = room {
            spares.push(self.event.expose_provenance());
        } else if let Ok(_entered) = self.card.enter() {
            // SAFETY: our own event. The driver keeps what queued waits still need.
            unsafe { (self.card.driver.cuEventDestroy_v2)(self.event) };
        }
    }
}

/// Measures, on the GPU's own clock, how long a stream takes over the work between two calls.
pub struct Timer {
    stream: Stream,
    start: Recorded,
    stop: Option<Recorded>,
}

impl Timer {
    /// Starts when the work submitted so far has ended. It does not block.
    ///
    /// # Errors
    /// Unless it is a GPU's stream, or if the driver refuses.
    pub fn start(stream: &Stream) -> Result<Timer> {
        let start = Recorded::new(&Current::of(stream)?, Kind::Timed)?;
        Ok(Self { stream: stream.clone(), start, stop: None })
    }

    /// Stops when the work submitted so far has ended. It does not block.
    ///
    /// # Errors
    /// If the driver refuses.
    pub fn stop(&mut self) -> Result<()> {
        self.stop = Some(Recorded::new(&Current::of(&self.stream)?, Kind::Timed)?);
        Ok(())
    }

    /// Waits for the last stop, and gives the time until then, to about a microsecond. Before
    /// any stop it is zero.
    ///
    /// # Errors
    /// If the GPU has failed.
    pub fn elapsed(&self) -> Result<Duration> {
        let Some(stop) = &self.stop else { return Ok(Duration::ZERO) };
        let (_entered, mut milliseconds) = (stop.card.enter()?, 0.0);
        stop.synchronize()?;
        // SAFETY: a valid place, and two timed events that have happened.
        unsafe {
            call!(
                stop.card.driver,
                cuEventElapsedTime(&mut milliseconds, self.start.event, stop.event)
            )?;
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl fmt::Debug for Timer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timer({})", self.stream.device())
    }
}
