//! One collective's work on a device, and who submits it when.

mod steps;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use rankwise_devices::{DeviceId, Event, Result, Stream};
use rankwise_transport::mesh::Birth;

use super::direct::{Addresses, Direct};
use super::ledger::{Ledger, UnderWay};
use super::nccl_codes::nccl_codes;
use super::operands::Operands;
use super::order::Order;
use super::side_stream::SideStream;
use super::watch::{device_failure, watch};
use crate::cut::LINE;
use crate::health::{Awaited, Health};
use crate::operation::Plan;
use crate::work::{Driver, Precede};
use crate::{ArgumentError, Call, Error, lock};

/// Counters compare cyclically, and this is ahead of every tick that may be waited for.
const FAR_AHEAD: usize = 1 << 30;

pub(crate) const UNPREPARED: &str = "its group must first have made a collective on the GPU";

pub(crate) type Backlog = Order<Transfer>;

/// All jobs of a process share its GPUs, and so their backlog.
static ON_GPUS: OnceLock<(Birth, Arc<Backlog>)> = OnceLock::new();

impl Backlog {
    /// The backlog of `device`, where `self` is the job's own.
    pub(crate) fn of(self: &Arc<Self>, device: DeviceId) -> Arc<Self> {
        let make = || {
            #[cfg(feature = "cuda")]
            {
                extern "C" fn at_exit() {
                    Backlog::on_gpus().inspect(|it| super::exit::fail_if_unseen(&it.ledger));
                }
                super::exit::call_at_exit(at_exit);
            }
            (Birth::now(), Arc::default())
        };
        if device == DeviceId::Cpu { self } else { &ON_GPUS.get_or_init(make).1 }.clone()
    }

    #[inline]
    fn on_gpus() -> Option<&'static Self> {
        ON_GPUS.get().filter(|it| !it.0.is_inherited()).map(|it| &*it.1)
    }

    /// The job's ledger and the GPUs', where they have entries.
    #[inline]
    fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        let backlogs = [Some(self), Self::on_gpus()].into_iter().flatten();
        backlogs.map(|backlog| &backlog.ledger).filter(|ledger| ledger.has_entries())
    }

    /// If it `may_wait`, learns the outcomes of the operations that streams have gone past.
    pub(crate) fn settle_streams(&self, may_wait: impl Fn() -> bool) {
        for ledger in self.ledgers().filter(|_| may_wait()) {
            ledger.settle(u64::MAX);
        }
    }

    /// Fails the group if the program may have computed on the output of a failed operation, in
    /// this job or on a GPU. If it `may_wait`, that includes those whose outcome is not known yet.
    #[inline]
    pub(crate) fn check_streams(&self, health: &Health, may_wait: impl Fn() -> bool) {
        for ledger in self.ledgers() {
            ledger.check(health, if may_wait() { u64::MAX } else { 0 });
        }
    }
}

/// What a call asks for.
pub(crate) struct Request {
    pub(crate) plan: Plan,
    pub(crate) operands: Operands,
    pub(crate) allows_nccl: bool,
    /// Whether nothing is to run beside it on its buffers' stream.
    pub(crate) is_in_stream: bool,
    /// Whether one of those streams is being captured in a graph.
    pub(crate) is_captured: bool,
}

#[derive(Debug)]
pub(crate) struct Transfer {
    pub(crate) plan: Plan,
    pub(crate) side: Arc<SideStream>,
    addresses: Addresses,
    /// The bytes that a piece takes of each part.
    pub(crate) width: usize,
    /// How many pieces this rank has anything in.
    pub(crate) pieces: usize,
    /// Whether NCCL could do it. All ranks answer alike.
    pub(crate) suits_nccl: bool,
    /// False if this rank knows without asking that it is staged.
    pub(crate) may_use_nccl: bool,
    /// Whether the group had NCCL at the call, whose thread then launches it.
    pub(crate) is_eager: bool,
    pub(crate) is_captured: bool,
    pub(crate) health: Arc<Health>,
    driver: Weak<dyn Driver>,
    pub(crate) backlog: Arc<Backlog>,
    /// Its number in the backlog, and the tick before its run.
    place: OnceLock<(u64, u32)>,
    /// Where it runs: on the side stream, or on the one stream of its buffers.
    stream: Stream,
    /// The buffers' other streams, and where each was at the call.
    homes: Vec<(Stream, Event)>,
    /// How many steps have been submitted. Whoever puts its work on a stream holds this.
    submitted: Mutex<usize>,
    /// Set once everything has been submitted.
    end: OnceLock<Event>,
    is_trusted: AtomicBool,
    is_over: AtomicBool,
}

impl Transfer {
    pub(crate) fn new(
        Request { plan, operands, allows_nccl, is_in_stream, is_captured }: Request,
        side: Arc<SideStream>,
        driver: &Arc<dyn Driver>,
        backlog: Arc<Backlog>,
    ) -> Result<Arc<Self>, Error> {
        let (Operands { inputs, outputs, mut homes, .. }, health) = (operands, driver.health());
        let collective = plan.collective();
        let suits_nccl =
            plan.reduction.is_none_or(|op| nccl_codes(plan.dtype, op, plan.size).is_some());
        let is_eager = suits_nccl && side.direct().is_some();
        let is_at_home = is_eager && homes.len() == 1 && (is_in_stream || is_captured);
        if is_captured && !is_at_home {
            let reason = match side.nccl.get() {
                _ if !suits_nccl => "NCCL does not have this reduction",
                None => UNPREPARED,
                Some(None) => "its group does not use NCCL",
                Some(Some(_)) => "its buffers belong to several streams",
            };
            return Err(ArgumentError::Capture { reason }.into());
        }
        let stream = if is_at_home { homes.remove(0) } else { side.stream.clone() };
        let homes = homes.into_iter().map(|home| home.record().map(|event| (home, event)));
        let homes = homes.collect::<Result<_>>();
        let parts = if plan.kind.shape().is_in_place() { 1 } else { plan.size };
        let width = side.piece_bytes / parts / LINE * LINE;
        let longest =
            collective.parts.largest(plan.size).max(collective.received.largest(plan.size));
        Ok(Arc::new(Self {
            homes: homes.map_err(|error| device_failure(health, side.device(), error))?,
            stream,
            addresses: Addresses { inputs: plan.has_inputs.then_some(inputs), outputs },
            width,
            // Even nothing has one, as it must be agreed on.
            pieces: longest.div_ceil(width).max(1),
            suits_nccl,
            may_use_nccl: allows_nccl && suits_nccl && matches!(side.device(), DeviceId::Cuda(_)),
            is_eager,
            is_captured,
            plan,
            side,
            health: health.clone(),
            driver: Arc::downgrade(driver),
            backlog,
            place: OnceLock::new(),
            submitted: Mutex::default(),
            end: OnceLock::new(),
            is_trusted: AtomicBool::new(false),
            is_over: AtomicBool::new(false),
        }))
    }

    /// What the ranks compare.
    pub(crate) fn call(&self) -> Call {
        if self.is_captured { self.plan.call.captured() } else { self.plan.call.on_device() }
    }

    /// Gives it the same place in the backlog, among the ticks, and in the queue that `push` adds it to.
    pub(crate) fn admit(self: &Arc<Self>, push: impl FnOnce()) {
        self.backlog.admit(self, |serial| {
            self.place.get_or_init(|| (serial, self.side.take_ticks(self.pieces + 1)));
            self.backlog.ledger.enter(serial, Arc::<Self>::downgrade(self));
            push();
        });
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

    /// Whether the device is past all of it, or for a captured one whether it is in the graph.
    pub(crate) fn has_ended(&self) -> bool {
        match self.is_captured {
            true => self.end.get().is_some(),
            false => self.side.reached.has_reached(self.last_tick()),
        }
    }

    pub(crate) fn failure(&self, error: impl std::fmt::Display) -> Error {
        device_failure(&self.health, self.side.device(), error)
    }

    /// Makes its stream wait for what the caller's streams had queued, and for the group's last transfer.
    fn begin(&self) -> Result<()> {
        self.side.continue_on(&self.stream)?;
        self.homes.iter().try_for_each(|(_, event)| self.stream.wait(event))
    }

    /// Marks the end of its work on its stream.
    fn seal(&self) -> Result<()> {
        // The tick comes first, or the next transfer's could overtake it from another stream.
        self.stream.set_counter(&self.side.reached, self.last_tick())?;
        let end = self.stream.record()?;
        self.side.note_end(&self.stream, &end);
        self.end.get_or_init(|| end);
        Ok(())
    }

    /// Has NCCL queue it. The stream comes to the first tick just before NCCL's work.
    fn launch(&self, nccl: &dyn Direct) -> Result<()> {
        let Self { plan, addresses, stream, .. } = self;
        if self.is_captured {
            if nccl.capture(plan, addresses, stream) {
                let _only_this_sets_it = self.end.set(stream.record()?);
            }
            return Ok(());
        }
        self.begin()?;
        stream.set_counter(&self.side.reached, self.tick(1))?;
        if nccl.launch(plan, addresses, stream) { self.seal() } else { Ok(()) }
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

    /// Fails if the group has, or if an earlier transfer that this one's input may come from has.
    /// That is sure to show only once its stream has come to it.
    pub(crate) fn check_sound(&self, call: Call) -> Result<(), Error> {
        self.backlog.ledger.check(&self.health, self.place().0);
        if self.health.has_failed() { Err(self.health.error(Some(call))) } else { Ok(()) }
    }

    /// Whether committing it would wait for no other rank's vote on NCCL.
    fn is_decided(&self) -> bool {
        !self.may_use_nccl || self.side.nccl.get().is_some() || self.is_over()
    }

    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::SeqCst)
    }

    /// What this process started before it on its device, on any thread, and has yet to commit.
    fn earlier(&self) -> impl Iterator<Item = Arc<Self>> {
        let is_here = |it: &Arc<Self>| it.side.device() == self.side.device();
        self.backlog.before(self.place().0).into_iter().filter(is_here)
    }

    /// Commits the earlier transfers, which are other groups', under this one's deadline.
    #[cfg(feature = "cuda")]
    pub(crate) fn commit_earlier(&self, call: Call) -> Result<(), Error> {
        for earlier in self.earlier() {
            watch(&self.health, call, &[], || earlier.is_decided(), || Ok(()))?;
            earlier.commit_alone();
        }
        Ok(())
    }

    /// Sees to it that all its work is on its stream, unless the group fails. Earlier transfers go
    /// first: NCCL needs one order on all ranks, and those of one group share its slots and ticks.
    pub(crate) fn commit(&self) {
        if self.end.get().is_none() {
            self.earlier().for_each(|earlier| earlier.commit_alone());
            self.commit_alone();
        }
    }

    fn commit_alone(&self) {
        if !self.is_eager {
            self.hurry();
            while !self.side.wait_for(self.health.longest_sleep(), || self.is_decided()) {
                self.health.check_interrupt();
            }
        }
        let mut submitted = lock(&self.submitted);
        match self.side.direct().filter(|_| self.suits_nccl) {
            _ if self.is_over() || self.health.has_failed() => {}
            Some(_) if std::mem::replace(&mut *submitted, 1) > 0 => {}
            Some(nccl) => drop(self.launch(nccl).map_err(|error| self.failure(error))),
            None => drop(self.submit(&mut submitted, self.pieces + 1)),
        }
        self.backlog.remove(self.place().0);
    }

    fn hurry(&self) {
        self.driver.upgrade().iter().for_each(|driver| driver.hurry());
    }

    /// Ends it. After a failure its stream may still be at work, so the buffers' streams wait for that.
    pub(crate) fn conclude(&self, succeeded: bool) {
        if succeeded {
            self.side.handled.set(self.last_tick());
        } else {
            if self.is_trusted.load(Ordering::SeqCst) {
                self.backlog.ledger.spoil(&self.health, self.side.device(), self.place().0);
            }
            // Every stream that waits for the host goes on.
            self.side.handled.set(self.tick(FAR_AHEAD));
            // The group has failed, so whoever takes the lock after this submits nothing, and a
            // launch that waits for peers is being aborted.
            drop(lock(&self.submitted));
            let join = |end| self.homes.iter().try_for_each(|(home, _)| home.wait(&end));
            if !self.homes.is_empty()
                && let Err(error) = self.stream.record().and_then(join)
            {
                log::debug!("a failed operation's streams could not be joined: {error}");
            }
            if !self.is_eager {
                self.side.keep_slots();
            }
        }
        self.is_over.store(true, Ordering::SeqCst);
        self.backlog.remove(self.place().0);
        self.backlog.ledger.forget(self.place().0);
        self.side.announce();
    }

    /// Notes that a stream is about to go on after it, however it ends. False if it has failed.
    fn trust(&self) -> bool {
        if !self.health.has_failed() {
            self.is_trusted.store(true, Ordering::SeqCst);
        }
        !self.health.has_failed()
    }
}

impl UnderWay for Transfer {
    fn health(&self) -> &Health {
        &self.health
    }

    fn is_passed(&self) -> bool {
        self.is_trusted.load(Ordering::SeqCst) && self.has_ended()
    }

    fn await_verdict(&self, limit: Duration) {
        self.hurry();
        self.side.wait_for(limit, || self.is_over());
    }
}

impl Precede for Transfer {
    fn precede(&self, stream: Option<&Stream>) -> bool {
        let other = stream.filter(|&it| *it != self.stream);
        // An event can't order a graph's work against what lies outside the graph.
        let is_apart = |it: &Stream| it.is_capturing().ok() != Some(self.is_captured);
        let homes = self.homes.iter().map(|(home, _)| home).filter(|_| stream.is_none());
        let mut waiters = other.into_iter().chain(homes);
        if waiters.clone().any(is_apart) {
            return false;
        }
        self.commit();
        let Some(end) = self.end.get().filter(|_| self.trust()) else { return false };
        waiters.try_for_each(|it| it.wait(end)).map_err(|error| self.failure(error)).is_ok()
    }

    fn is_captured(&self) -> bool {
        self.is_captured
    }
}
