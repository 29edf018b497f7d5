//! Messages from and to device buffers, each of which goes whole through pinned memory.
//!
//! No stream waits for the host here, and the threads that drive the mailbox make no driver call.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rankwise_devices::{Counter, Device, Event, RawBuffer, Stream};

use super::payload::Payload;
use super::{Messages, Outcome, Received, Request};
use crate::device::{Held, Operand, Operands, Pinned, Prober, device_failure, watch};
use crate::health::{Awaited, Health};
use crate::progress::contain;
use crate::site::Caller;
use crate::work::{Precede, Slot};
use crate::{Call, Cause, Error, Work, lock};

/// Past this much pinned memory in sends, synchronizing one waits for it to end.
const MAX_UNSENT_BYTES: usize = 256 << 20;
/// The least that a send counts for, which bounds their number too.
const MIN_UNSENT_BYTES: usize = 256 << 10;

/// Three threads, which exist only while they have work.
#[derive(Debug)]
pub(super) struct Relay {
    /// Posts each send once its data has left the device, and the sends behind it in their order.
    departures: Stream,
    held: AtomicUsize,
    unsent_bytes: Arc<AtomicUsize>,
    /// Takes what has arrived to the device.
    arrivals: Stream,
    /// A stream for that on each device.
    copiers: Mutex<Vec<Stream>>,
    prober: Prober,
}

impl Relay {
    pub(super) fn new() -> Self {
        let [departures, arrivals] = [(); 2].map(|()| Device::cpu().stream().clone());
        let (held, unsent_bytes, copiers) = Default::default();
        Self { departures, held, unsent_bytes, arrivals, copiers, prober: Prober::new() }
    }

    #[inline]
    fn holds_sends(&self) -> bool {
        self.held.load(Ordering::Acquire) > 0
    }

    #[inline]
    pub(super) fn wait_for_sends(&self) {
        if self.holds_sends() {
            let _a_panic_was_printed = self.departures.synchronize();
        }
    }

    pub(super) fn wait_for_arrivals(&self) {
        let _a_panic_was_printed = self.arrivals.synchronize();
    }

    fn copier(&self, home: &Stream) -> rankwise_devices::Result<Stream> {
        let mut copiers = lock(&self.copiers);
        if let Some(copier) = copiers.iter().find(|it| it.device() == home.device()) {
            return Ok(copier.clone());
        }
        Device::of(home).new_stream().inspect(|copier| copiers.push(copier.clone()))
    }
}

/// A device buffer, and its bounce buffer in pinned memory.
struct Bounce {
    health: Arc<Health>,
    data: Operand,
    home: Stream,
    pinned: Arc<Pinned>,
    /// 1 once the copy between them has been made.
    copied: Counter,
    /// After a send's copy, or before a receive.
    mark: Event,
}

impl Bounce {
    fn new(health: &Arc<Health>, mut operands: Operands) -> Result<Self, Error> {
        let device = operands.device()?;
        let (home, sent) = (operands.homes.remove(0), operands.inputs.pop());
        let data = sent.unwrap_or_else(|| operands.outputs[0]);
        let make = || {
            let pinned = Arc::new(Pinned::new(&home, data.bytes())?);
            let copied = Counter::new(&Device::of(&home))?;
            if sent.is_some() {
                // SAFETY: both have this length. The buffer's own stream orders its later uses, and
                // keeps the bounce buffer if the send ends first.
                unsafe { home.copy_raw(pinned.at(0), data.pointer(), data.bytes()) }?;
                home.set_counter(&copied, 1)?;
            }
            Ok(Self { health: health.clone(), data, mark: home.record()?, home, pinned, copied })
        };
        make().map_err(|error: rankwise_devices::Error| device_failure(health, device, error))
    }

    /// # Safety
    ///
    /// The bounce buffer outlives the result, which is used only while no copy is under way.
    unsafe fn on_host(&self) -> RawBuffer {
        // SAFETY: the caller's promise.
        unsafe { RawBuffer::new(self.pinned.at(0), self.data.len, self.data.dtype) }
    }

    fn failure(&self, error: rankwise_devices::Error) -> Error {
        device_failure(&self.health, self.home.device(), error)
    }

    fn wait_until_copied(&self, relay: &Relay, by: &Stream, call: Call) -> Result<(), Error> {
        let members = &self.health.members;
        let own = members.iter().position(|&it| it == self.health.rank()).unwrap_or(0);
        let call = call.of(self.data.dtype, self.data.len).on_device();
        let inspect = || {
            relay.prober.probe(by, &self.health);
            Ok(())
        };
        watch(&self.health, call, &[Awaited::Message(own)], || self.copied.has_reached(1), inspect)
    }

    /// Takes the first `len` elements to the device.
    fn store(&self, relay: &Relay, len: usize, call: Call) -> Result<(), Error> {
        let copier = relay.copier(&self.home).map_err(|error| self.failure(error))?;
        let submit = || {
            copier.wait(&self.mark)?;
            let bytes = len * self.data.dtype.size();
            // SAFETY: the message fits both. The buffer is held until the copy has been made, or
            // until its stream waits for that.
            unsafe { copier.copy_raw(self.data.pointer(), self.pinned.at(0), bytes) }?;
            copier.set_counter(&self.copied, 1)
        };
        let submitted = submit().map_err(|error| self.failure(error));
        submitted.and_then(|()| self.wait_until_copied(relay, &copier, call)).inspect_err(|_| {
            let _the_device_has_failed = copier.record().and_then(|end| self.home.wait(&end));
            copier.keep(self.pinned.clone());
        })
    }
}

/// A send whose copy is on its buffer's stream.
struct Departure {
    bounce: Bounce,
    unsent_bytes: Arc<AtomicUsize>,
    /// Whether its caller has gone on, and may never look at how it ends.
    is_trusted: AtomicBool,
}

impl Departure {
    fn new(bounce: Bounce, relay: &Relay) -> Arc<Self> {
        let unsent_bytes = relay.unsent_bytes.clone();
        let departure = Self { bounce, unsent_bytes, is_trusted: AtomicBool::new(false) };
        departure.unsent_bytes.fetch_add(departure.weight(), Ordering::Relaxed);
        Arc::new(departure)
    }

    fn weight(&self) -> usize {
        self.bounce.data.bytes().max(MIN_UNSENT_BYTES)
    }

    fn finish<B>(&self, held: &Held<B>, result: Result<(), Error>) {
        self.unsent_bytes.fetch_sub(self.weight(), Ordering::Relaxed);
        if let (Err(error), true) = (&result, self.is_trusted.load(Ordering::SeqCst)) {
            // Otherwise later messages would take its place.
            self.bounce.health.blame_self(Cause::Aborted, format_args!("could not send: {error}"));
        }
        held.finish(result, &self.bounce.health);
    }
}

impl Precede for Departure {
    fn precede(&self, stream: Option<&Stream>) -> bool {
        if self.unsent_bytes.load(Ordering::Relaxed) > MAX_UNSENT_BYTES {
            return false;
        }
        self.is_trusted.store(true, Ordering::SeqCst);
        let waited = stream.map_or(Ok(()), |stream| stream.wait(&self.bounce.mark));
        waited.map_err(|error| self.bounce.failure(error)).is_ok()
    }
}

impl Messages {
    /// Runs `task` on one of the relay's threads. A waiter may be asleep on the mailbox meanwhile.
    fn relay(self: &Arc<Self>, thread: &Stream, task: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let (messages, task) = (self.clone(), Mutex::new(Some(task)));
        let run = Arc::new(move || {
            let Some(task) = lock(&task).take() else { return };
            contain(|| task(&messages));
            drop(messages.announce(lock(&messages.state), Vec::new()));
        });
        let again = run.clone();
        // If no thread could be started it still runs, only with no overlap.
        if thread.enqueue(move || run()).is_completed() {
            again();
        }
    }

    fn hold_send(self: &Arc<Self>, post: impl FnOnce(&Arc<Self>) + Send + 'static) {
        self.relay.held.fetch_add(1, Ordering::AcqRel);
        let caller = Caller::here();
        self.relay(&self.relay.departures, move |messages| {
            let _caller = caller.enter();
            contain(|| post(messages));
            messages.relay.held.fetch_sub(1, Ordering::AcqRel);
        });
    }

    /// Starts a send, which must not overtake one whose data is still on a device.
    #[inline]
    pub(super) fn start_behind_held_sends(self: &Arc<Self>, request: Request, payload: Payload) {
        match self.relay.holds_sends() {
            true => self.hold_send(move |messages| messages.start(request, payload)),
            false => self.start(request, payload),
        }
    }

    /// `buffer` keeps the operand alive, unless the caller outlasts the work.
    pub(crate) fn send_from_device<B: Send + 'static>(
        self: &Arc<Self>,
        operands: Operands,
        buffer: B,
        to: usize,
        tag: u64,
    ) -> Work<B> {
        let request = Request::Send { to, tag };
        let checked = self.check(request, request.call());
        let departure = match checked.and_then(|()| Bounce::new(&self.health, operands)) {
            Ok(bounce) => Departure::new(bounce, &self.relay),
            Err(error) => return Work::failed(error, buffer, self.clone()),
        };
        let held = Held::new(buffer, departure.clone());
        let work = Work::new(held.slot.clone(), self.driver()).on_device(held.clone());
        self.hold_send(move |messages| {
            let bounce = &departure.bounce;
            if let Err(error) =
                bounce.wait_until_copied(&messages.relay, &bounce.home, request.call())
            {
                bounce.home.keep(bounce.pinned.clone());
                return departure.finish(&held, Err(error));
            }
            // SAFETY: the copy has been made, and `finish` holds the bounce buffer until the payload has been dropped.
            let (on_host, janitor) = (unsafe { bounce.on_host() }, messages.relay.arrivals.clone());
            let finish = move |_, outcome: Outcome, _: &Health| {
                departure.finish(&held, outcome.map(drop));
                drop(janitor.enqueue(move || drop((held, departure))));
            };
            messages.start(request, Payload::owning(on_host, request.call(), finish));
        });
        work
    }

    /// `buffer` keeps the operand alive, unless the caller outlasts the work.
    pub(crate) fn recv_to_device<B: Send + 'static>(
        self: &Arc<Self>,
        operands: Operands,
        buffer: B,
        from: Option<usize>,
        tag: u64,
    ) -> Work<(B, Received), B> {
        let bounce = match Bounce::new(&self.health, operands) {
            Ok(bounce) => bounce,
            Err(error) => return Work::failed(error, buffer, self.clone()),
        };
        let (request, slot, messages) = (Request::Receive { from, tag }, Slot::new(), self.clone());
        let work = Work::new(slot.clone(), self.driver());
        // SAFETY: `finish` holds the bounce buffer until the payload has been dropped, and copies only then.
        let on_host = unsafe { bounce.on_host() };
        let finish = move |_, outcome: Outcome, _: &Health| {
            messages.relay(&messages.relay.arrivals, move |messages| {
                let store = |it: Received| bounce.store(&messages.relay, it.len, request.call());
                match outcome.and_then(|received| store(received).map(|()| received)) {
                    Ok(received) => slot.fill((buffer, received)),
                    Err(error) => slot.fail(error, buffer, &messages.health),
                }
            });
        };
        self.start(request, Payload::owning_mut(on_host, request.call(), finish));
        work
    }
}
