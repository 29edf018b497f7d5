//! What a group keeps on its device: a stream, two counters, and pinned memory.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use rankwise_devices::{Counter, DType, Device, DeviceId, Event, Result, Stream, Tensor};

use super::direct::Direct;
use super::watch::Prober;
use crate::cut::LINE;
use crate::lock;

/// The host works on one piece while the stream brings the next and takes away the last.
pub(super) const SLOTS: usize = 3;

/// Host memory that a device's streams copy to and from while the host goes on.
#[derive(Debug)]
pub(crate) struct Pinned {
    address: usize,
    _memory: Tensor,
}

impl Pinned {
    pub(crate) fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        let mut memory = Tensor::for_overwrite(&Device::of(stream).host(), DType::U8, &[bytes])?;
        Ok(Self { address: memory.as_mut()?.as_mut_ptr().expose_provenance(), _memory: memory })
    }

    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }
}

/// Each transfer gets a run of *ticks*, by which the stream and the host tell how far they are.
#[derive(Debug)]
pub(crate) struct SideStream {
    pub(crate) stream: Stream,
    /// The stream's tick.
    pub(crate) reached: Counter,
    /// The host's tick.
    pub(crate) handled: Counter,
    ticks: AtomicU32,
    /// The bytes that a piece may have on either side.
    pub(super) piece_bytes: usize,
    /// Made when something is first staged.
    slots: OnceLock<Arc<Pinned>>,
    /// What the ranks have agreed on.
    pub(crate) nccl: OnceLock<Option<Arc<dyn Direct>>>,
    /// The end of the last transfer to be submitted, and its stream.
    tail: Mutex<Option<(Stream, Event)>>,
    news: (Mutex<()>, Condvar),
    /// Drops what transfers leave behind, since that takes driver calls.
    janitor: Stream,
    pub(super) prober: Prober,
}

impl SideStream {
    pub(crate) fn new(home: &Stream, ranks: usize) -> Result<Arc<Self>> {
        let device = Device::of(home);
        Ok(Arc::new(Self {
            stream: device.new_stream()?,
            reached: Counter::new(&device)?,
            handled: Counter::new(&device)?,
            ticks: AtomicU32::new(0),
            // More ranks need more to hide their latency.
            piece_bytes: (ranks << 19).clamp(1 << 20, 8 << 20).max(ranks * LINE),
            slots: OnceLock::new(),
            nccl: OnceLock::new(),
            tail: Mutex::default(),
            news: Default::default(),
            janitor: Device::cpu().stream().clone(),
            prober: Prober::new(),
        }))
    }

    pub(crate) fn device(&self) -> DeviceId {
        self.stream.device()
    }

    /// NCCL, if the ranks have chosen it.
    pub(crate) fn direct(&self) -> Option<&dyn Direct> {
        self.nccl.get()?.as_deref()
    }

    /// Makes `stream` wait for the group's last transfer, so that the ticks come in order.
    pub(super) fn continue_on(&self, stream: &Stream) -> Result<()> {
        let tail = lock(&self.tail).clone().filter(|(last, _)| last != stream);
        tail.map_or(Ok(()), |(_, end)| stream.wait(&end))
    }

    pub(super) fn note_end(&self, stream: &Stream, end: &Event) {
        let _dropped_outside_the_lock = lock(&self.tail).replace((stream.clone(), end.clone()));
    }

    /// Returns the tick before the run. Runs must be taken in the order of the group's queue.
    pub(super) fn take_ticks(&self, count: usize) -> u32 {
        self.ticks.fetch_add(count as u32, Ordering::Relaxed)
    }

    pub(super) fn make_slots(&self) -> Result<()> {
        if self.slots.get().is_none() {
            let slots = Pinned::new(&self.stream, SLOTS * 2 * self.piece_bytes)?;
            self.slots.get_or_init(|| Arc::new(slots));
        }
        Ok(())
    }

    /// Where a piece's input and output lie. The slots must have been made.
    pub(crate) fn slot(&self, piece: usize) -> [*mut u8; 2] {
        let slots = self.slots.get().expect("the first submission makes the slots");
        [0, 1].map(|side| slots.at((piece % SLOTS * 2 + side) * self.piece_bytes))
    }

    /// After a failure, copies may still be queued when the group is gone.
    pub(super) fn keep_slots(&self) {
        self.stream.keep(self.slots.get().cloned());
    }

    /// Wakes whoever waits for the carrier to be chosen, or for a transfer to be over.
    pub(crate) fn announce(&self) {
        drop(lock(&self.news.0));
        self.news.1.notify_all();
    }

    /// Waits up to `limit` for it to be `ready`, and says whether it is.
    pub(super) fn wait_for(&self, limit: Duration, ready: impl Fn() -> bool) -> bool {
        let waited = self.news.1.wait_timeout_while(lock(&self.news.0), limit, |()| !ready());
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub(crate) fn discard(&self, remains: impl Send + 'static) {
        drop(self.janitor.enqueue(move || drop(remains)));
    }

    /// Waits until the buffers of operations that nobody waited for have been dropped.
    pub(crate) fn close(&self) {
        let _a_destructors_panic_was_printed = self.janitor.synchronize();
    }
}
