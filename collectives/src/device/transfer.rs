//! One collective's work on its group's side stream, and who submits it when.
//!
//! Staging `n` pieces takes `n + 1` *steps*. The first waits for the caller's streams, and fetches
//! as many pieces as there are slots. Step `i + 1` waits until the host has handled piece `i`,
//! stores it, and fetches another into its slot. The stream's tick is `i + 1` once piece `i` has
//! been fetched, and `n + 1` at the end.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rankwise_devices::{DeviceId, Event, Result, Stream};

use super::nccl_codes::nccl_codes;
use super::operands::{Operand, Operands};
use super::side_stream::{SLOTS, SideStream};
use super::watch::{device_failure, watch};
use crate::cut::LINE;
use crate::health::{Awaited, Health};
use crate::operation::{Plan, Slice};
use crate::work::{Driver, Precede};
use crate::{Call, Error, lock};

/// Counters compare cyclically, and this is ahead of every tick that may be waited for.
const FAR_AHEAD: usize = 1 << 30;

/// A rank's transfers, in any group, that are neither committed nor over, in the order of their calls.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    transfers: Mutex<BTreeMap<u64, Weak<Transfer>>>,
    serials: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Transfer {
    pub(crate) plan: Plan,
    pub(crate) side: Arc<SideStream>,
    inputs: Vec<Operand>,
    outputs: Vec<Operand>,
    /// The bytes that a piece takes of each part.
    pub(crate) width: usize,
    /// How many pieces this rank has anything in.
    pub(crate) pieces: usize,
    /// Whether NCCL could do it. All ranks answer alike.
    pub(crate) suits_nccl: bool,
    /// False if this rank knows without asking that it is staged.
    pub(crate) may_use_nccl: bool,
    health: Arc<Health>,
    driver: Weak<dyn Driver>,
    backlog: Arc<Backlog>,
    /// Its number in the backlog, and the tick before its run.
    place: OnceLock<(u64, u32)>,
    /// The buffers' streams, and where each was at the call.
    homes: Vec<(Stream, Event)>,
    /// How many steps have been submitted. Whoever puts its work on the side stream holds this.
    submitted: Mutex<usize>,
    /// Set once everything has been submitted.
    end: OnceLock<Event>,
    is_over: AtomicBool,
}

impl Transfer {
    pub(crate) fn new(
        plan: Plan,
        side: Arc<SideStream>,
        Operands { inputs, outputs, homes, .. }: Operands,
        allows_nccl: bool,
        driver: &Arc<dyn Driver>,
        backlog: Arc<Backlog>,
    ) -> Result<Arc<Self>> {
        let homes = homes.into_iter().map(|home| home.record().map(|event| (home, event)));
        let collective = plan.collective();
        let suits_nccl = plan.reduction.is_none_or(|op| nccl_codes(plan.dtype, op).is_some());
        let parts = if plan.kind.shape().is_in_place() { 1 } else { plan.size };
        let width = side.piece_bytes / parts / LINE * LINE;
        let longest =
            collective.parts.largest(plan.size).max(collective.received.largest(plan.size));
        Ok(Arc::new(Self {
            homes: homes.collect::<Result<_>>()?,
            inputs,
            outputs,
            width,
            // Even nothing has one, as it must be agreed on.
            pieces: longest.div_ceil(width).max(1),
            suits_nccl,
            may_use_nccl: allows_nccl && suits_nccl && matches!(side.device(), DeviceId::Cuda(_)),
            plan,
            side,
            health: driver.health().clone(),
            driver: Arc::downgrade(driver),
            backlog,
            place: OnceLock::new(),
            submitted: Mutex::default(),
            end: OnceLock::new(),
            is_over: AtomicBool::new(false),
        }))
    }

    /// What a piece takes of each part.
    pub(crate) fn range(&self, piece: usize) -> Range<usize> {
        piece * self.width..(piece + 1) * self.width
    }

    /// The address of a slice of the plan's sources.
    pub(crate) fn source(&self, slice: &Slice) -> *mut u8 {
        let tensors = if self.plan.has_inputs { &self.inputs } else { &self.outputs };
        tensors[slice.tensor].pointer().wrapping_add(slice.bytes.start)
    }

    /// The address of a slice of its targets.
    pub(crate) fn target(&self, slice: &Slice) -> *mut u8 {
        self.outputs[slice.tensor].pointer().wrapping_add(slice.bytes.start)
    }

    /// Gives it the same place in the backlog, among the ticks, and in the queue that `push` adds it to.
    pub(crate) fn admit(self: &Arc<Self>, push: impl FnOnce()) {
        let mut transfers = lock(&self.backlog.transfers);
        let serial = self.backlog.serials.fetch_add(1, Ordering::Relaxed);
        self.place.get_or_init(|| (serial, self.side.take_ticks(self.pieces + 1)));
        transfers.insert(serial, Arc::downgrade(self));
        push();
    }

    fn place(&self) -> (u64, u32) {
        *self.place.get().expect("a transfer is admitted before anyone else sees it")
    }

    pub(crate) fn tick(&self, number: usize) -> u32 {
        self.place().1.wrapping_add(number as u32)
    }

    pub(crate) fn last_tick(&self) -> u32 {
        self.tick(self.pieces + 1)
    }

    pub(crate) fn failure(&self, error: impl std::fmt::Display) -> Error {
        device_failure(&self.health, self.side.device(), error)
    }

    /// Makes the side stream wait for what the caller's streams had queued.
    pub(crate) fn begin(&self) -> Result<()> {
        self.homes.iter().try_for_each(|(_, event)| self.side.stream.wait(event))
    }

    /// Marks the end of its work on the side stream.
    pub(crate) fn seal(&self) -> Result<()> {
        let end = self.side.stream.record()?;
        self.side.stream.set_counter(&self.side.reached, self.last_tick())?;
        self.end.get_or_init(|| end);
        self.side.announce();
        Ok(())
    }

    #[allow(unsafe_code)]
    fn fetch(&self, piece: usize) -> Result<()> {
        let (side, [input, output]) = (&self.side, self.side.slot(piece));
        let packed = if self.plan.kind.shape().is_in_place() { output } else { input };
        for (slice, at) in self.plan.sources().packed(self.range(piece)) {
            // SAFETY: a piece fits its slot, which the host leaves alone until the tick below. The
            // buffers are held until the side stream is past this, or until their streams wait for that.
            unsafe { side.stream.copy_raw(packed.add(at.start), self.source(&slice), at.len()) }?;
        }
        side.stream.set_counter(&side.reached, self.tick(piece + 1))
    }

    #[allow(unsafe_code)]
    fn store(&self, piece: usize) -> Result<()> {
        let (side, [_, packed]) = (&self.side, self.side.slot(piece));
        if !side.handled.has_reached(self.tick(piece + 1)) {
            side.stream.wait_counter(&side.handled, self.tick(piece + 1))?;
        }
        for (slice, at) in self.plan.targets().packed(self.range(piece)) {
            // SAFETY: as in `fetch`. The host is done with the slot, and the targets are exclusive.
            unsafe { side.stream.copy_raw(self.target(&slice), packed.add(at.start), at.len()) }?;
        }
        Ok(())
    }

    fn submit(&self, submitted: &mut usize, steps: usize) -> Result<(), Error> {
        let step = |step: usize| match step.checked_sub(1) {
            None => {
                self.side.make_slots()?;
                self.begin()?;
                (0..self.pieces.min(SLOTS)).try_for_each(|piece| self.fetch(piece))
            }
            Some(piece) if piece + SLOTS < self.pieces => {
                self.store(piece).and_then(|()| self.fetch(piece + SLOTS))
            }
            Some(piece) if step < self.pieces => self.store(piece),
            Some(piece) => self.store(piece).and_then(|()| self.seal()),
        };
        while *submitted < steps {
            if self.health.has_failed() {
                return Err(self.health.error(None));
            }
            *submitted += 1;
            step(*submitted - 1).map_err(|error| self.failure(error))?;
        }
        Ok(())
    }

    /// For the thread that runs it: tells the side stream that `handled` pieces are done, and submits what
    /// can then go ahead.
    pub(crate) fn advance(&self, handled: usize) -> Result<(), Error> {
        self.side.handled.set(self.tick(handled));
        // Anyone else who holds the lock is submitting everything, and may be waiting for this thread.
        match self.submitted.try_lock() {
            Ok(mut submitted) => self.submit(&mut submitted, handled + 1),
            Err(_) => Ok(()),
        }
    }

    /// Waits until this rank's own stream has come to `tick`.
    pub(crate) fn wait_for_tick(&self, call: Call, tick: u32) -> Result<(), Error> {
        let is_there = || self.side.reached.has_reached(tick);
        watch(&self.health, call, &[Awaited::Message(self.plan.rank)], is_there, || {
            self.inspect();
            Ok(())
        })
    }

    /// Has the group failed soon, if the device has.
    pub(crate) fn inspect(&self) {
        self.side.prober.probe(&self.side.stream, &self.health);
    }

    fn is_staged(&self) -> bool {
        !self.may_use_nccl || self.side.uses_nccl.get() == Some(&false)
    }

    /// Whether committing it would wait for no other rank. NCCL is entered only when all have been
    /// heard, which the group's thread sees to.
    fn is_decided(&self) -> bool {
        self.is_staged() || self.end.get().is_some() || self.is_over.load(Ordering::Acquire)
    }

    /// What this rank started before it on its device, on any thread, and has yet to commit.
    fn earlier(&self) -> Vec<Arc<Self>> {
        let transfers = lock(&self.backlog.transfers);
        let earlier = Vec::from_iter(transfers.range(..self.place().0).map(|(_, it)| it.clone()));
        drop(transfers);
        let is_here = |it: &Arc<Self>| it.side.device() == self.side.device();
        earlier.iter().filter_map(Weak::upgrade).filter(is_here).collect()
    }

    /// Lets this rank's earlier operations, which are other groups', get onto the GPU first. NCCL
    /// needs one order on all ranks, and its kernels may hold up whatever is queued after them.
    #[cfg(feature = "cuda")]
    pub(crate) fn commit_earlier(&self, call: Call) -> Result<(), Error> {
        for earlier in self.earlier() {
            watch(&self.health, call, &[], || earlier.is_decided(), || Ok(()))?;
            let _its_own_work_tells = earlier.commit();
        }
        Ok(())
    }

    /// Keeps it from being concluded while NCCL may still put it on the side stream. `None` if it is too late.
    #[cfg(feature = "cuda")]
    pub(crate) fn hold_open(&self) -> Option<impl Sized> {
        Some(lock(&self.submitted)).filter(|_| !self.health.has_failed())
    }

    /// Sees to it that all its work is on the side stream. The [earlier](Self::earlier) ones must be
    /// committed first, in their order: those of one group share its slots and its ticks.
    fn commit(&self) -> Result<(), Error> {
        self.driver.upgrade().iter().for_each(|driver| driver.hurry());
        while !self.side.wait_for(self.health.longest_sleep(), || self.is_decided()) {
            self.health.check_interrupt();
        }
        let mut submitted = lock(&self.submitted);
        let result = match self.is_staged() && !self.is_over.load(Ordering::Acquire) {
            true => self.submit(&mut submitted, self.pieces + 1),
            false => Ok(()),
        };
        lock(&self.backlog.transfers).remove(&self.place().0);
        result
    }

    /// Lets every stream that waits for the host go on, after a failure.
    pub(crate) fn release(&self) {
        self.side.handled.set(self.tick(FAR_AHEAD));
    }

    /// Ends it. After a failure the side stream may still be at work, so the buffers' streams wait for that.
    pub(crate) fn conclude(&self, succeeded: bool) {
        if succeeded {
            self.side.handled.set(self.last_tick());
        } else {
            self.release();
            // The group has failed, so whoever takes the lock after this submits nothing. A launch
            // holds it until NCCL's abort has returned, as NCCL may queue work until then.
            drop(lock(&self.submitted));
            let side = &self.side.stream;
            let join = |end| self.homes.iter().try_for_each(|(home, _)| home.wait(&end));
            if let Err(error) = side.record().and_then(join) {
                log::debug!("a failed operation's streams could not be joined: {error}");
            }
            self.side.keep_slots();
        }
        self.is_over.store(true, Ordering::Release);
        lock(&self.backlog.transfers).remove(&self.place().0);
        self.side.announce();
    }
}

impl Precede for Transfer {
    fn precede(&self, stream: Option<&Stream>) -> bool {
        for transfer in self.earlier() {
            let _its_own_work_tells = transfer.commit();
        }
        let is_sound = self.commit().is_ok() && !self.health.has_failed();
        let Some(end) = self.end.get().filter(|_| is_sound) else { return false };
        let waited = match stream {
            Some(stream) => stream.wait(end),
            None => self.homes.iter().try_for_each(|(home, _)| home.wait(end)),
        };
        waited.map_err(|error| self.failure(error)).is_ok()
    }
}
