//! Messages from and to device buffers, each of which goes whole through host memory.
//!
//! That memory is pinned up to a limit, and ordinary beyond it. Making a message wait for room
//! instead would deadlock with a peer that takes its messages in another order.
//!
//! No stream waits for the host here, and the threads that drive the mailbox make no driver call.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rankwise_devices::{Counter, DType, Device, Event, RawBuffer, Stream, Tensor};

use super::payload::Payload;
use super::{Messages, Outcome, Received, Request};
use crate::device::{Held, Operand, Operands, Prober, device_failure, watch};
use crate::health::{Awaited, Health};
use crate::progress::contain;
use crate::site::Caller;
use crate::work::{Precede, Slot};
use crate::{ArgumentError, Call, Cause, Error, Work, lock};

/// Once a group's sends, or its receives, have pinned this much, further ones pin nothing.
const MAX_PINNED_BYTES: usize = 256 << 20;
/// Past this much host memory in sends, synchronizing one waits for it to end.
const MAX_UNSENT_BYTES: usize = 256 << 20;
/// The least that a send counts for, which bounds their number too.
const MIN_UNSENT_BYTES: usize = 256 << 10;

/// The values of a bounce buffer's counter: its stream has come to the copy, and has made it.
const READY: u32 = 1;
const COPIED: u32 = 2;

/// Three threads, which exist only while they have work.
#[derive(Debug)]
pub(super) struct Relay {
    /// Posts each send once its data has left the device, and the sends behind it in their order.
    departures: Stream,
    held: AtomicUsize,
    unsent_bytes: Arc<AtomicUsize>,
    /// By receives, and by sends.
    pinned_bytes: [Arc<AtomicUsize>; 2],
    /// Takes what has arrived to the device.
    arrivals: Stream,
    /// A stream for that on each device.
    copiers: Mutex<Vec<Stream>>,
    prober: Prober,
}

impl Relay {
    pub(super) fn new() -> Self {
        let [departures, arrivals] = [(); 2].map(|()| Device::cpu().stream().clone());
        let (held, unsent_bytes, pinned_bytes, copiers) = Default::default();
        let prober = Prober::new();
        Self { departures, held, unsent_bytes, pinned_bytes, arrivals, copiers, prober }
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

/// Bytes that count towards a total until this is dropped.
struct Claim(Arc<AtomicUsize>, usize);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

/// A bounce buffer.
struct HostMemory {
    address: usize,
    _memory: Tensor,
    /// Present if it is pinned.
    claim: Option<Claim>,
}

impl HostMemory {
    fn new(
        home: &Stream,
        bytes: usize,
        total: &Arc<AtomicUsize>,
    ) -> rankwise_devices::Result<Self> {
        let add = |before| (before < MAX_PINNED_BYTES).then(|| before + bytes);
        let has_room = total.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        let claim = has_room.then(|| Claim(total.clone(), bytes));
        let host = if has_room { Device::of(home).host() } else { Device::cpu() };
        let mut memory = Tensor::for_overwrite(&host, DType::U8, &[bytes])?;
        let address = memory.as_mut()?.as_mut_ptr().expose_provenance();
        Ok(Self { address, _memory: memory, claim })
    }

    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

/// A device buffer, and its bounce buffer.
struct Bounce {
    health: Arc<Health>,
    call: Call,
    data: Operand,
    home: Stream,
    host: Arc<HostMemory>,
    progress: Counter,
    /// Before a receive, or after a send's copy.
    mark: Event,
}

impl Bounce {
    fn new(messages: &Messages, mut operands: Operands, call: Call) -> Result<Self, Error> {
        let (device, health, relay) = (operands.device()?, &messages.health, &messages.relay);
        if operands.is_captured()? {
            return Err(ArgumentError::Capture { reason: "messages go through the host" }.into());
        }
        let (home, sent) = (operands.homes.remove(0), operands.inputs.pop());
        let data = sent.unwrap_or_else(|| operands.outputs[0]);
        let make = || {
            let total = &relay.pinned_bytes[usize::from(sent.is_some())];
            let host = Arc::new(HostMemory::new(&home, data.bytes(), total)?);
            let (progress, mark) = (Counter::new(&Device::of(&home))?, home.record()?);
            let call = call.of(data.dtype, data.len).on_device();
            Ok::<_, rankwise_devices::Error>(Self {
                health: health.clone(),
                call,
                data,
                home,
                host,
                progress,
                mark,
            })
        };
        let mut bounce = make().map_err(|error| device_failure(health, device, error))?;
        if sent.is_some() {
            // The caller queues it. Queued later, it could land behind a kernel that waits for the
            // very rank that waits for this message.
            let (home, host) = (&bounce.home, &bounce.host);
            // SAFETY: both have this length. The buffer's own stream orders its later uses, and
            // keeps the bounce buffer if the send ends first.
            let queued =
                unsafe { bounce.copy(relay, home, host.start(), data.pointer(), data.bytes()) };
            let marked = queued.and_then(|()| home.record().map_err(|it| bounce.failure(it)));
            bounce.mark = marked.inspect_err(|_| home.keep(host.clone()))?;
        }
        Ok(bounce)
    }

    /// # Safety
    ///
    /// The bounce buffer outlives the result, which is used only while no copy is under way.
    unsafe fn on_host(&self) -> RawBuffer {
        // SAFETY: the caller's promise.
        unsafe { RawBuffer::new(self.host.start(), self.data.len, self.data.dtype) }
    }

    fn failure(&self, error: rankwise_devices::Error) -> Error {
        device_failure(&self.health, self.home.device(), error)
    }

    fn wait_until(&self, value: u32, relay: &Relay, by: &Stream) -> Result<(), Error> {
        let members = &self.health.members;
        let own = members.iter().position(|&it| it == self.health.rank()).unwrap_or(0);
        let inspect = || {
            relay.prober.probe(by, &self.health);
            Ok(())
        };
        let has_come = || self.progress.has_reached(value);
        watch(&self.health, self.call, &[Awaited::Message(own)], has_come, inspect)
    }

    /// Queues the copy between the two buffers.
    ///
    /// # Safety
    ///
    /// As [`Stream::copy_raw`].
    unsafe fn copy(
        &self,
        relay: &Relay,
        by: &Stream,
        target: *mut u8,
        source: *const u8,
        bytes: usize,
    ) -> Result<(), Error> {
        let report = |value| by.set_counter(&self.progress, value).map_err(|it| self.failure(it));
        if self.host.claim.is_none() {
            // With ordinary memory the driver would wait for the stream, and it has no deadline.
            report(READY)?;
            self.wait_until(READY, relay, by)?;
        }
        // SAFETY: the caller's promise.
        unsafe { by.copy_raw(target, source, bytes) }.map_err(|error| self.failure(error))?;
        report(COPIED)
    }

    /// Takes the first `len` elements to the device.
    fn store(&self, relay: &Relay, len: usize) -> Result<(), Error> {
        let copier = relay.copier(&self.home).map_err(|error| self.failure(error))?;
        let copy = || {
            copier.wait(&self.mark).map_err(|error| self.failure(error))?;
            let bytes = len * self.data.dtype.size();
            // SAFETY: the message fits both. The buffer is held until the copy has been made, or
            // until its stream waits for that.
            unsafe { self.copy(relay, &copier, self.data.pointer(), self.host.start(), bytes) }?;
            self.wait_until(COPIED, relay, &copier)
        };
        copy().inspect_err(|_| {
            let _the_device_has_failed = copier.record().and_then(|end| self.home.wait(&end));
            copier.keep(self.host.clone());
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
        // A graph can't wait for what lies outside it.
        if stream.is_some_and(|it| it.is_capturing().unwrap_or(true)) {
            return false;
        }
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
        let departure = match checked.and_then(|()| Bounce::new(self, operands, request.call())) {
            Ok(bounce) => Departure::new(bounce, &self.relay),
            Err(error) => return Work::failed(error, buffer, self.clone()),
        };
        let held = Held::new(buffer, departure.clone());
        let work = Work::new(held.slot.clone(), self.driver()).on_device(held.clone());
        self.hold_send(move |messages| {
            let bounce = &departure.bounce;
            if let Err(error) = bounce.wait_until(COPIED, &messages.relay, &bounce.home) {
                bounce.home.keep(bounce.host.clone());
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
        let request = Request::Receive { from, tag };
        let bounce = match Bounce::new(self, operands, request.call()) {
            Ok(bounce) => bounce,
            Err(error) => return Work::failed(error, buffer, self.clone()),
        };
        let (slot, messages) = (Slot::new(), self.clone());
        let work = Work::new(slot.clone(), self.driver());
        // SAFETY: `finish` holds the bounce buffer until the payload has been dropped, and copies only then.
        let on_host = unsafe { bounce.on_host() };
        let finish = move |_, outcome: Outcome, _: &Health| {
            messages.relay(&messages.relay.arrivals, move |messages| {
                let store = |it: Received| bounce.store(&messages.relay, it.len);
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
